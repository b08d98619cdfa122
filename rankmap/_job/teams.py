"""The team behind a `comm`."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias, cast

from rankmap._job.job import Job
from rankmap._job.team import ALONE, Team

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from torch.distributed import ProcessGroup

    from rankmap._job.mpi import MpiTeams
    from rankmap._job.store import StoreTeams

Comm: TypeAlias = "Intracomm | ProcessGroup | None"


class Teams:
    """Each is kept for as long as its communicator or process group.

    A transport is imported with its library: a program with no `comm` needs neither. Of two
    threads that come at once, `setdefault` gives both the same one.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        # Early where that can be, since a rank whose import fails can't tell the others.
        for library, teams in ("mpi4py.MPI", "over_mpi"), ("torch.distributed", "over_torch"):
            if library in sys.modules:
                getattr(self, teams)

    @cached_property
    def over_mpi(self) -> "MpiTeams":
        from rankmap._job.mpi import MpiTeams

        return cast(MpiTeams, vars(self).setdefault("over_mpi", MpiTeams(self._job)))

    @cached_property
    def over_torch(self) -> "StoreTeams":
        from rankmap._job.store import StoreTeams

        return cast(StoreTeams, vars(self).setdefault("over_torch", StoreTeams(self._job)))

    def of(self, comm: "Comm | Team") -> Team:
        """This sends no message."""
        if comm is None or isinstance(comm, Team):
            return comm or ALONE
        if isinstance(comm, getattr(sys.modules.get("mpi4py.MPI"), "Comm", ())):
            return self.over_mpi.team_of(comm)
        dist = sys.modules.get("torch.distributed")
        if isinstance(comm, getattr(dist, "ProcessGroup", ())):
            return self.over_torch.team_of(comm, dist)
        if dist and isinstance(comm, int) and comm == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(
                "comm is what new_group gives a rank that is not a member.\n"
                "Call rankmap only on the ranks of the group."
            )
        raise TypeError(
            f"comm is {comm!r}; it must be an mpi4py communicator, a torch.distributed process "
            "group or None."
        )
