"""The team behind a `comm`, and that of a torch job that has no process group yet."""

import math
import os
import sys
import threading
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from rankmap._core.errors import LauncherError, RankFailedError
from rankmap._core.text import host_name
from rankmap._job import vote
from rankmap._job.job import Job
from rankmap._job.mpi import MpiTeams
from rankmap._job.store import StoreTransport
from rankmap._job.team import ALONE, Team
from rankmap._job.vote import VotingTeam

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from torch.distributed import ProcessGroup

Comm: TypeAlias = "Intracomm | ProcessGroup | None"


class JobTeam(VotingTeam):
    """All the ranks that a launcher started, which met where its variables say."""

    def __init__(self, transport: StoreTransport, job: Job) -> None:
        super().__init__(transport, job.learn)
        self.fresh_store = transport.fresh_store


class Teams:
    """Each is kept for as long as its communicator or process group."""

    def __init__(self, job: Job) -> None:
        self._job, self._of_mpi = job, MpiTeams(job)
        self._of_groups: WeakKeyDictionary[Any, Team] = WeakKeyDictionary()
        self._old_words: set[bytes] = set()

    def of(self, comm: "Comm | Team") -> Team:
        """This sends no message."""
        if comm is None or isinstance(comm, Team):
            return comm or ALONE
        if isinstance(comm, getattr(sys.modules.get("mpi4py.MPI"), "Comm", ())):
            return self._of_mpi.team_of(comm)
        dist = sys.modules.get("torch.distributed")
        if isinstance(comm, getattr(dist, "ProcessGroup", ())):
            return self._of_group(comm, dist)
        if dist and isinstance(comm, int) and comm == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(
                "comm is what new_group gives a rank that is not a member.\n"
                "Call rankmap only on the ranks of the group."
            )
        raise TypeError(
            f"comm is {comm!r}; it must be an mpi4py communicator, a torch.distributed process "
            "group or None."
        )

    def _of_group(self, group: Any, dist: Any) -> Team:
        if group not in self._of_groups:
            try:
                store = dist.distributed_c10d._get_process_group_store(group)
            except KeyError:
                raise ValueError(
                    "comm is a process group that has been destroyed, or that torch.distributed "
                    "didn't make.\nPass group.WORLD, or a group from new_group."
                ) from None
            is_world = dist.get_process_group_ranks(group) == list(range(dist.get_world_size()))
            transport = StoreTransport(store, group.rank(), group.size(), is_world, self._old_words)
            self._of_groups[group] = VotingTeam(transport, self._job.learn)
        return self._of_groups[group]

    def meet(self, call: str, longest_wait: float = math.inf) -> JobTeam:
        """Collective. Bring the launcher's ranks together. torch.distributed must be imported."""
        dist, launch = sys.modules["torch.distributed"], self._job.locate()
        if launch.job_size == 1 and launch.exact:
            store, rank, size = dist.HashStore(), 0, 1
        elif has_meeting_place():
            store, rank, size = self._rendezvous(dist, call, min(longest_wait, vote.timeout()))
        else:
            raise LauncherError(
                f"This process is one of {launch.job_size} ranks, but MASTER_ADDR and MASTER_PORT "
                "don't say where they meet.\nPass comm=MPI.COMM_WORLD, or start the job with "
                "torchrun."
            )
        return JobTeam(StoreTransport(store, rank, size, True, self._old_words), self._job)

    def _rendezvous(self, dist: Any, call: str, seconds: float) -> tuple[Any, int, int]:
        """torch's own, which blocks where no launcher serves the store."""
        rank, size = self._job.launchers_rank(), self._job.launchers_size()
        usual = dist.default_pg_timeout
        timeout = timedelta(seconds=min(seconds, usual.total_seconds()))
        warning = threading.Timer(vote.WARNING_SECONDS, vote.warn, (call, rank))
        warning.start()
        try:
            store, rank, size = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        except dist.DistError as error:
            cause = str(error).partition("\n")[0]
            raise RankFailedError(
                f"In {call}, rank {rank} on {host_name()} couldn't meet the other ranks at "
                f"MASTER_ADDR and MASTER_PORT ({cause}).\nCheck those, and that all the job's "
                "ranks make this call."
            ) from None
        finally:
            warning.cancel()
        store.set_timeout(usual)
        return store, rank, size

    def hand_over(self, team: JobTeam, group: Any) -> None:
        """Let the team that started a group be that group's, since its ranks have met."""
        self._of_groups[group] = team


def has_meeting_place() -> bool:
    return "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
