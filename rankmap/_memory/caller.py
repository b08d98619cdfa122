"""One rank in one call, with all that it can read and all that it remembers of its shares."""

from typing import NamedTuple

from rankmap._core.records import Launch
from rankmap._job.job import Job
from rankmap._job.relatives import Relatives
from rankmap._job.team import Team
from rankmap._memory.claims import Claims
from rankmap._memory.entries import Shift
from rankmap._node.machine import Machine


class Caller(NamedTuple):
    team: Team
    launch: Launch
    machine: Machine
    job: Job
    claims: Claims
    relatives: Relatives
    # By pool, and then by local rank: what the last call together left each of its ranks.
    shifts: dict[str, dict[int, Shift]]

    @property
    def local_rank(self) -> int:
        return -1 if self.launch.local_rank is None else self.launch.local_rank
