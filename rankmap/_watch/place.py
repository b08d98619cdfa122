"""Where a rank is, and how much of it is the rank's."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

from rankmap import _binding, _budget, _ranks
from rankmap._core import files, processes
from rankmap._core.records import Assignment, Gpu
from rankmap._machine.machine import Machine
from rankmap._machine.occupancy import Occupancy
from rankmap._ranks import identity, job
from rankmap._rules.sharing import CONTEXT


class Place(NamedTuple):
    """Unlike a budget, these shares include what the rank holds, so peaks compare with them."""

    mine: Assignment | None = None  # None if it couldn't be worked out
    device: int | None = None
    host: int | None = None
    sharers: int = 1
    forsaken: Gpu | None = None  # its own GPU, if it is on another

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.mine.gpus if self.mine else ()

    def facts(self) -> dict[str, Any]:
        gpus = [{"uuid": g.uuid, "index": g.physical_index, "name": g.name} for g in self.gpus]
        for entry, gpu in zip(gpus, self.gpus, strict=True):
            if gpu.instance.isdecimal():
                entry["tile"] = int(gpu.instance)
        return {"gpus": gpus, "share": {"device": self.device, "host": self.host}}


def look(machine: Machine, mine: Assignment | None = None) -> Place:
    """It sends no message. What is wrong with the job is for the program's own calls to raise."""
    with suppress(Exception):
        launch = job.locate(_ranks.ALONE)
        mine = mine or _binding.own_assignment(machine, launch)
        looks = [machine.occupancy(gpu) for gpu in mine.gpus]
        host = resident("VmRSS")
        # Where only a context could read a GPU's memory, the budget would open one in a child.
        is_mute = any(not (o.reading or g.unified) for o, g in zip(looks, mine.gpus, strict=True))
        asked = Assignment(None, 0, "") if is_mute else mine
        shares = _budget.agree_on_shares(_ranks.ALONE, machine, launch, asked)
        host += shares.nbytes["host"]
        if mine.gpu is None or is_mute:
            return Place(mine, None, host)
        sharers = shares.sharers["device"]
        device = share_of(looks[0], sharers) or shares.nbytes["device"] + CONTEXT
        return Place(mine, device, host, sharers)
    return Place(mine)


def is_own(pid: int) -> bool:
    """This process and its descendants, less those that are ranks themselves."""
    if pid == os.getpid() or not processes.descends_from(pid, os.getpid()):
        return pid == os.getpid()
    return identity.rank_of(pid) in (None, job.place()[0], job.launchers_rank())


def in_fact(machine: Machine, place: Place) -> Place:
    """Where the rank's memory is, which without `bind` may not be the GPU that is its own."""
    if not place.gpus or any(machine.occupancy(gpu).held_by(is_own) for gpu in place.gpus):
        return place
    for ordinal, gpu in enumerate(machine.visible_gpus().gpus):
        if (look := machine.occupancy(gpu)).held_by(is_own):
            others = [pid for pid in look.holders or () if not is_own(pid)]
            sharers = 1 + sum(map(identity.is_of_this_job, others))
            mine, share = Assignment(gpu, ordinal, ""), share_of(look, sharers)
            return Place(mine, share, place.host, sharers, place.gpus[0])
    return place


def share_of(occupancy: Occupancy, sharers: int) -> int | None:
    """An equal part of what is free or this job's, if the driver can tell."""
    ours = occupancy.held_by(lambda pid: is_own(pid) or identity.is_of_this_job(pid))
    if ours is None or occupancy.reading is None:
        return None
    return (occupancy.reading.free + ours) // sharers


def resident(figure: str) -> int:
    return files.sizes("/proc/self/status").get(figure, 0)
