"""What the processes above and beside a rank show of how it was started.

A container may hide them, so every answer here may be that nothing is known.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise

from rankmap._core import files, processes
from rankmap._core.text import host_name
from rankmap._job import launcher_table
from rankmap._job.launchers import Starter

_TASK = "SLURM_TASK_PID"


def kernels_name(pid: int) -> str:
    """The kernel keeps 15 characters of a name, and the table of launchers goes by those."""
    return (processes.name_of(pid) or "")[:15]


def nearest() -> Starter | None:
    """The nearest launcher's daemon above this process."""
    for child, parent in pairwise([os.getpid(), *processes.ancestors(os.getpid())]):
        if (name := kernels_name(parent)) in launcher_table.DAEMONS:
            env = processes.environment(child)
            return Starter(name, env, parent) if env else None
    return None


def node_key(starter: Starter | None) -> str:
    """The same for the ranks of one node: the machine, and the daemon that started them there.

    An MPI launcher starts one daemon for each of the job's nodes, and numbers the local ranks
    under it. Slurm's is one for each step, and so says less than the machine does.
    """
    boot = files.read("/proc/sys/kernel/random/boot_id")  # separate hosts may all be "localhost"
    is_one_for_each_node = starter and starter.daemon in launcher_table.MPI_DAEMONS
    return ascii([host_name(), boot, starter.pid if starter and is_one_for_each_node else 0])


def environments_beside() -> list[dict[str, str]]:
    """Those with which this rank's siblings were started, going up as far as the nearest daemon."""
    import psutil

    for child, parent in pairwise([os.getpid(), *processes.ancestors(os.getpid())]):
        others = []
        with suppress(psutil.Error):
            others = [each.pid for each in psutil.Process(parent).children() if each.pid != child]
        if others or kernels_name(parent) in launcher_table.DAEMONS:
            return list(filter(None, map(processes.environment, others)))
    return []


def is_typed_at_a_shell(env: Mapping[str, str]) -> bool | None:
    """Whether Slurm's task is an interactive shell that ran this program. None if it is hidden.

    Every step that such a shell starts inherits SLURM_PTY_PORT, but only the shell has a terminal.
    The task is asked, since `nohup` or `setsid` may have taken this process's away. A shell gives
    each command a process group of its own, which a program under `srun --pty` hasn't.
    """
    task = launcher_table.plain_number(env, _TASK)
    if not task or processes.environment(task).get(_TASK) != env[_TASK]:
        return None
    return has_terminal(task) and task != os.getpgrp()


def has_terminal(pid: int | str = "self") -> bool:
    """psutil goes by the terminal's device file, which a container may lack."""
    fields = (files.read(f"/proc/{pid}/stat") or "").rpartition(") ")[2].split()
    return len(fields) > 4 and fields[4] != "0"
