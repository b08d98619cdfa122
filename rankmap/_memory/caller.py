"""One rank in one call, with all that it can read and all that it remembers of its shares."""

from typing import NamedTuple

from rankmap._core.records import Launch
from rankmap._job.job import Job
from rankmap._job.relatives import Relatives
from rankmap._job.team import Team
from rankmap._memory.claims import Claims
from rankmap._memory.entries import Shift
from rankmap._node.machine import Machine


class PastUse(NamedTuple):
    """What `unseen` goes by, for one GPU."""

    before: int = 0  # in use when this process was last seen to have no context there
    promised: int = 0  # the largest share that it has been told


class Caller(NamedTuple):
    team: Team
    launch: Launch
    machine: Machine
    job: Job
    claims: Claims
    relatives: Relatives
    # By pool, and then by local rank: what the last call together left each of its ranks.
    shifts: dict[str, dict[int, Shift]]
    past: dict[str, PastUse]  # by UUID

    @property
    def local_rank(self) -> int:
        return -1 if self.launch.local_rank is None else self.launch.local_rank
