"""Reading a list of devices as people type it."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from rankmap import _vendors
from rankmap._core.errors import NoSuchOrdinalError, whole_number
from rankmap._core.records import Assignment
from rankmap._core.text import count
from rankmap._job.signals import collective
from rankmap._job.teams import Comm
from rankmap._placement.device import (
    Device,
    assignment_of,
    call_if_in_doubt,
    physical_device,
    visible_devices,
    visible_ordinal,
)
from rankmap._placement.process import PROCESS

_FORMS = '"auto", "cpu", "cuda", "cuda:1", 1, "0,1", a torch.device, a Device, or a list of them'


@collective
def parse_devices(spec: Any, comm: Comm = None) -> tuple[Device, ...]:
    """Return the devices that `spec` names, in its order and each once.

    It sends a message only where `physical_device` would.

    Args:
        spec: "cpu", "cuda:1", an ordinal, "0,1", a torch.device, a Device, or a list of them.
            "cuda" is this rank's GPU, and "auto" is every visible GPU, or else the CPU. Intel's
            GPUs go by "xpu".
        comm: Passed to `physical_device`.

    Returns:
        The devices, as a tuple.

    Raises:
        NoDeviceError: A GPU that is named isn't there. For an ordinal it is a ValueError too.
        ValueError: `spec` names no device.

    Example:
        >>> [device.ordinal for device in rankmap.models.parse_devices("cuda:1, 0")]
        [1, 0]
    """
    team = PROCESS.teams.of(comm)
    with call_if_in_doubt(team, "parse_devices"):
        devices = [device for entry in entries(spec) for device in _resolve(entry, comm)]
        return tuple(dict.fromkeys(devices))


def entries(spec: Any) -> list[Device | int | str]:
    """The parts of `spec`: devices, ordinals, and "auto", "cpu" or "own", the rank's GPU."""
    items = spec if isinstance(spec, list | tuple | range) else [spec]
    parts = [entry for item in items for entry in _read(item)]
    if not parts:
        raise ValueError(f"{spec!r} names no device.\nUse {_FORMS}.")
    return parts


def _read(item: Any) -> Iterator[Device | int | str]:
    if isinstance(item, getattr(sys.modules.get("torch"), "device", ())):
        item = str(item)
    if isinstance(item, Device):
        yield item
    elif isinstance(item, str):
        yield from (_read_word(word.strip()) for word in item.split(",") if word.strip())
    elif hasattr(item, "__index__"):
        yield whole_number("A device's ordinal", item, 0)
    else:
        raise TypeError(f"{item!r}, a {type(item).__name__}, is not a device.\nUse {_FORMS}.")


def _read_word(word: str) -> int | str:
    gpu = "|".join(vendor.labels.device_prefix for vendor in _vendors.VENDORS)
    if prefix := re.match(rf"({gpu})\b", word.lower()):
        _refuse_anothers(word, prefix[1])
    if re.fullmatch(gpu, word.lower()):
        return "own"
    if word.lower() in ("auto", "cpu", "cpu:0"):
        return word.lower().removesuffix(":0")
    if number := re.fullmatch(rf"(?:(?:{gpu})\s*:\s*)?(-?[0-9]{{1,9}})", word.lower()):
        return whole_number("A device's ordinal", int(number[1]), 0)
    raise ValueError(f"{word[:80]!r} is not a device.\nUse {_FORMS}.")


def _refuse_anothers(word: str, prefix: str) -> None:
    machine = PROCESS.state().machine
    if all(vendor.labels.device_prefix == prefix for vendor in machine.possible_vendors()):
        return
    if machine.visible_gpus().gpus and (own := machine.vendor().labels.device_prefix) != prefix:
        raise ValueError(
            f"{word[:80]!r} is not a device here, where the GPUs go by {own!r}.\n"
            f'Use "{own}", "{own}:0", or an ordinal.'
        )


def _resolve(entry: Device | int | str, comm: Comm) -> tuple[Device, ...]:
    """The devices that one of `entries` stands for in this process."""
    machine = PROCESS.state().machine
    if isinstance(entry, Device):
        assignment = assignment_of(entry, machine)
        if assignment.gpu:
            assignment = assignment._replace(ordinals=(visible_ordinal(machine, assignment),))
        return (Device(assignment, machine.simulated),)
    if entry == "cpu":
        return (Device(Assignment(reason="it was asked for"), machine.simulated),)
    if entry == "own":
        return (physical_device(comm, require_gpu=True),)
    visible, origin = visible_devices(), machine.visible_gpus().origin
    if isinstance(entry, str):  # "auto"
        return visible or (Device(Assignment(reason=origin), machine.simulated),)
    if entry >= len(visible):
        name = f"{machine.vendor().labels.device_prefix}:{entry}"
        if not visible:
            raise NoSuchOrdinalError(f'There is no {name}: {origin}.\nUse "cpu" or "auto".')
        raise NoSuchOrdinalError(
            f"There is no {name}: this process sees {count(len(visible), 'GPU')} {origin}.\n"
            f"Use an ordinal from 0 to {len(visible) - 1}; ordinals aren't nvidia-smi's numbers."
        )
    return (visible[entry],)
