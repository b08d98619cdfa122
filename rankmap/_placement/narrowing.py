"""The note that rankmap leaves beside a mask that it narrowed.

With it, later calls know the rank's GPUs, and count their sharers as the policy laid them out.
"""

import re

from rankmap._core.records import ABSTAINS, Assignment, Launch, PolicyPosition, VisibleGpus
from rankmap._core.text import count
from rankmap._placement.plan import POLICIES

VARIABLE = "RANKMAP_NARROWED"
# The position, the local ranks on each of the GPUs, and whose note it is. A part may be "-".
_NOTE = re.compile(r"(\w+|-) ([0-9]{1,9}) ([0-9]{1,9}) ([0-9,/]+|-) (.*)", re.DOTALL)


def note_for(mine: Assignment, launch: Launch) -> str:
    policy, place, gpus = mine.position or ("topology" if mine.is_placed else "-", 0, 0)
    sharers = "-"
    if mine.sharers and mine.gpu:
        sharers = "/".join(",".join(map(str, mine.sharers.get(gpu.uuid, ()))) for gpu in mine.gpus)
    return f"{policy} {place} {gpus} {sharers} {_owner(mine, launch)}"


def as_before(mine: Assignment, launch: Launch, note: str | None) -> Assignment:
    """An assignment with the position and the sharers that it had before the mask was narrowed."""
    found = _NOTE.fullmatch(note) if note and mine.gpu else None
    if not found or not mine.gpu:
        return mine
    policy, place, gpus, lists, owner = found.groups()
    uuids, _, rank = owner.partition(" ")
    # Ranks of a job started below this one inherit the note, and they all share its GPUs.
    if mine.gpu.uuid not in uuids.split(",") or rank != _rank(launch):
        return mine
    ranks = [
        tuple(int(n[:9]) for n in each.split(",") if n) for each in lists.strip("-").split("/")
    ]
    is_known = policy in POLICIES and int(place) < int(gpus)
    return mine._replace(
        position=PolicyPosition(policy, int(place), int(gpus)) if is_known else None,
        sharers={uuid: each for uuid, each in zip(uuids.split(","), ranks, strict=False) if each},
    )


def left_to(visible: VisibleGpus, launch: Launch, note: str) -> Assignment | None:
    """All of the visible GPUs, if a plan that a number can't repeat left them to this rank."""
    if not visible.gpus:
        return ABSTAINS if note == note_for(ABSTAINS, launch) else None
    is_placed = note.startswith("topology ")
    if len(visible.gpus) == 1 and not is_placed:
        return None
    reason = f"rankmap left it {count(len(visible.gpus), 'GPU')} {visible.origin}"
    mine = visible.assign(visible.gpus, reason)._replace(is_placed=is_placed)
    return mine if note.endswith(f" {_owner(mine, launch)}") else None


def _owner(mine: Assignment, launch: Launch) -> str:
    return f"{','.join(gpu.uuid for gpu in mine.gpus)} {_rank(launch)}"


def _rank(launch: Launch) -> str:
    return f"{launch.source}={launch.local_rank}/{launch.job_size}"
