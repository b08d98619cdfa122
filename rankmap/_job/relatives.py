"""Which of a node's processes are of this one's job, for the sake of sharing memory.

A job is the processes that were started together: a launcher's ranks, a torch group,
pytest-xdist's workers, or those workers of a pool that have bound. Most have a number on their
node, which for a rank is its local rank.
"""

import os
import re
import sys
from collections.abc import Iterable
from functools import cached_property
from typing import cast

from rankmap._core import processes
from rankmap._core.records import Launch
from rankmap._core.text import digest
from rankmap._job import launcher_table
from rankmap._job.job import Job
from rankmap._job.starters import kernels_name

XDIST_RUN = "PYTEST_XDIST_TESTRUNUID"
_KEY = "rankmap job"
_XDIST_WORKER, _XDIST_COUNT = "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"


class Relatives:
    """What takes reading /proc is worked out when it is first needed, and then kept.

    Attributes:
        launch: The launcher's account of the node. pytest-xdist's workers are lone processes to all
            else, so here they are ranks that no policy has spread.
        number: This process's on the node, or that of the rank that started it. -1 if unknown.
    """

    def __init__(self, job: Job, launch: Launch, is_real: bool) -> None:
        self._job, self.launch = job, launch
        self.number = -1 if launch.local_rank is None else launch.local_rank
        self._run = ""  # pytest-xdist's name for it
        worker = re.fullmatch("gw([0-9]{1,9})", os.environ.get(_XDIST_WORKER, ""))
        workers = launcher_table.plain_number(os.environ, _XDIST_COUNT)
        if is_real and launch.job_size == 1 and worker and workers and XDIST_RUN in os.environ:
            self._run, self.number = os.environ[XDIST_RUN], int(worker[1])
            self.launch = Launch(None, workers, True, 1, "pytest-xdist")

    @cached_property
    def is_worker(self) -> bool:
        """Whether this is a pool's worker, and not a rank that a program has started as one."""
        parent = processes.pools_parent()
        if not parent or self.launch.job_size == 1:
            return bool(parent)
        return self._job.rank_of(parent) == self._job.launchers_rank()

    @property
    def number_when_bound(self) -> int:
        """A worker that binds is a sharer of its own."""
        return -1 if self.is_worker else self.number

    @property
    def are_pooled(self) -> bool:
        """Whether the job's processes take tasks each for itself, and so some may never bind."""
        was_spawned = "mpi4py.futures.server" in sys.orig_argv
        return bool(self._run) or _futures_pool() or was_spawned

    @property
    def idle(self) -> tuple[int, ...]:
        """The numbers that count only if they bind: a lone pool's parent, or its master."""
        if self.launch.job_size == 1:
            return () if self._run else (0,)
        is_beside_the_master = _futures_pool() and self._job.place()[0] == self.number
        return (0,) if is_beside_the_master else ()

    @cached_property
    def key(self) -> str:
        """Eight hex digits that the job's processes on this node have in common."""
        if self._run:
            return digest(self._run)
        if self.launch.job_size == 1 and (inherited := _workers_settings().get(_KEY)):
            return str(inherited)
        if self.launch.job_size == 1:
            return digest(processes.token(processes.pools_parent() or os.getpid()))
        if self._variable and any(self._job.signs(os.getpid())):
            return self._job.key()
        return digest(f"the ranks of {processes.token(self._root)}")

    def pass_on(self) -> None:
        """Make the pools that this process starts part of its job, though it is a worker itself."""
        if self.is_worker and self.launch.job_size == 1:
            _workers_settings()[_KEY] = self.key

    @cached_property
    def _variable(self) -> str:
        """The one that gives the ranks' numbers, if they were started with it."""
        launcher = None if self._run else self._job.launcher()
        if launcher and launcher.local_rank in processes.environment():
            return launcher.local_rank
        return ""

    @cached_property
    def _root(self) -> int:
        """The process that started the job's on this node."""
        name = self._variable or XDIST_RUN
        own = os.environ.get(name)
        for pid in processes.ancestors(os.getpid()):
            inherits_it = own and processes.environment(pid).get(name) == own
            if not inherits_it or kernels_name(pid) in launcher_table.DAEMONS:
                break
        else:
            return os.getppid()
        # A worker of pytest-xdist sets its variables itself, so it wasn't started with them.
        if self._run and processes.environment().get(name) == own:
            return next(processes.ancestors(pid), pid)
        return pid if self._run or self._variable else processes.pools_parent() or pid

    @cached_property
    def _own_branch(self) -> int:
        return self.branch_of([os.getpid(), *processes.ancestors(os.getpid())])

    def branch_of(self, lineage: list[int]) -> int:
        """The root's child that a process is or descends from, or 0. `lineage` starts with it."""
        if self.launch.local_size == 1 or self._root <= 1 or self._root not in lineage[1:]:
            return 0
        return lineage[lineage.index(self._root) - 1]

    def number_of(self, lineage: list[int]) -> int | None:
        """The number of the rank that a process is part of, or -1 if that rank's is unknown.

        None for a process of no rank.
        """
        if not (branch := self.branch_of(lineage)):
            return None
        launcher, env = self._job.launcher(), processes.environment(lineage[0])
        # Lightning's first rank starts the others with the variables that it has set itself.
        if launcher and not self._run and launcher.local_rank in env:
            own = self._job.variables()
            if any(env.get(name) != own.get(name) for name in launcher.job_names):
                return None
            return launcher_table.plain_number(env, launcher.local_rank)
        if branch == self._own_branch:
            return self.number
        return None if self._variable else -1

    def candidates(self) -> Iterable[int]:
        """All that may be the job's."""
        if self.launch.local_size == 1 or self._root <= 1:
            return ()
        return list(self._family.members())

    @cached_property
    def _family(self) -> processes.Family:
        return processes.Family(self._root)


def _workers_settings() -> dict[str, object]:
    """What `multiprocessing` has handed to this worker, and will hand to its own."""
    if not processes.pools_parent():
        return {}
    return cast(dict[str, object], sys.modules["multiprocessing"].current_process()._config)


def _futures_pool() -> bool:
    """Whether this runs under `python -m mpi4py.futures`, where rank 0 hands out the tasks."""
    return getattr(sys.modules.get("mpi4py.futures._core"), "SharedPool", None) is not None
