"""Reading a list of devices as people type it."""

import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rankmap import _job, _machine, _mpi
from rankmap._device import Device, choice_of, physical_device, visible_devices, visible_ordinal
from rankmap._errors import NoDeviceError, whole_number
from rankmap._records import Choice
from rankmap._text import count

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_FORMS = '"auto", "cpu", "cuda", "cuda:1", 1, "0,1", a torch.device, a Device, or a list of them'


class NoSuchOrdinalError(NoDeviceError, ValueError):
    """Either the argument or the machine may be at fault, so callers may catch either."""


def parse_devices(spec: Any, comm: "Intracomm | None" = None) -> tuple[Device, ...]:
    """Return the devices that `spec` names, in its order and each once.

    Numbers are ordinals. `"cuda"` is this rank's GPU, and `"auto"` is every visible GPU, or the
    CPU if there is none. It sends a message only where `physical_device` would.
    """
    team = _mpi.team_of(comm)
    asks_mpi = team.spans_world and _job.locate(team).local_rank is None
    with (team if asks_mpi else _mpi.ALONE).call("parse_devices"):
        devices = [device for entry in entries(spec) for device in _resolve(entry, comm)]
        return tuple(dict.fromkeys(devices))


def entries(spec: Any) -> list[Device | int | str]:
    """The parts of `spec`: devices, ordinals, and the words auto, cpu and cuda."""
    parts = [entry for item in _items(spec) for entry in _read(item)]
    if not parts:
        raise ValueError(f"{spec!r} names no device.\nUse {_FORMS}.")
    return parts


def _items(spec: Any) -> list[Any]:
    return list(spec) if isinstance(spec, list | tuple | range) else [spec]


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
    if named := re.fullmatch(r"(auto|cuda|cpu)|(cpu):0", word.lower()):
        return named[1] or named[2]
    if number := re.fullmatch(r"(?:cuda\s*:\s*)?(-?[0-9]{1,9})", word.lower()):
        return whole_number("A device's ordinal", int(number[1]), 0)
    raise ValueError(f"{word[:80]!r} is not a device.\nUse {_FORMS}.")


def _resolve(entry: Device | int | str, comm: "Intracomm | None") -> tuple[Device, ...]:
    machine = _machine.current()
    if isinstance(entry, Device):
        choice = choice_of(entry, machine)
        if choice.gpu:
            choice = choice._replace(ordinal=visible_ordinal(machine, choice))
        return (Device(choice, machine.simulated),)
    if entry == "cpu":
        return (Device(Choice(None, 0, "it was asked for"), machine.simulated),)
    if entry == "cuda":
        return (physical_device(comm, require_gpu=True),)
    visible, origin = visible_devices(), machine.view().origin
    if isinstance(entry, str):
        return visible or (Device(Choice(None, 0, origin), machine.simulated),)
    if entry >= len(visible):
        if not visible:
            raise NoSuchOrdinalError(f'There is no cuda:{entry}: {origin}.\nUse "cpu" or "auto".')
        raise NoSuchOrdinalError(
            f"There is no cuda:{entry}: this process sees {count(len(visible), 'GPU')} {origin}.\n"
            f"Use an ordinal from 0 to {len(visible) - 1}; ordinals aren't nvidia-smi's numbers."
        )
    return (visible[entry],)
