"""Telling one job from another with no message."""

import os
from hashlib import blake2b

from rankmap._core import files, processes
from rankmap._ranks import job
from rankmap._rules import launcher_sets

_PORT = "--control-port"


def job_key() -> str:
    """The same on every rank of a launcher's job. A launcher may use it again for a later one."""
    size, pid = job.place()[1], os.getpid()
    signs = _signs(pid) if size > 1 else [os.uname().nodename, pid]
    return blake2b(ascii([size, signs]).encode(), digest_size=4).hexdigest()


def rank_of(pid: int) -> int | None:
    """The rank of this job that a process is, or was started by."""
    launcher = job.launcher()
    if launcher is None or job.place()[1] == 1 or _signs(pid) != _signs(os.getpid()):
        return None
    return launcher_sets.plain_number(files.environment(str(pid)), launcher.rank)


def is_of_this_job(pid: int) -> bool:
    """Ranks that a program started itself were given no variables, but are its children."""
    if rank_of(pid) is not None:
        return True
    launcher = job.launcher()
    if job.place()[1] == 1 or (launcher and launcher.rank in files.environment("self")):
        return False
    return os.getppid() > 1 and processes.descends_from(pid, os.getppid())


def _signs(pid: int) -> list[str | None]:
    launcher, env = job.launcher(), files.environment(str(pid))
    if launcher is None:
        return []
    signs = [env.get(name) for name in launcher.job_names]
    # Hydra tells its ranks no name for their job, but all its proxies call back to one port.
    for process, name in files.ancestors(pid):
        if name in launcher.daemons:
            words = (files.read(f"/proc/{process}/cmdline") or "").split("\0")
            return signs + [words[n + 1] for n, word in enumerate(words) if word == _PORT]
    return signs
