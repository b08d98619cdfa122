"""What a dry run needs to know of the GPU that it stands for. Asking opens no context."""

import math
import os
import re
from typing import NamedTuple

from rankmap import _frameworks
from rankmap._core.records import MARGIN, MIB, PAGE, Gpu
from rankmap._frameworks import torch_settings
from rankmap._frameworks.pools import TorchRules
from rankmap._frameworks.torch import Adapter
from rankmap._node.machine import Machine
from rankmap.models._source import need

_USUAL_CAPABILITY = (8, 0)


class Card(NamedTuple):
    name: str
    ordinal: int
    total: int
    capability: tuple[int, int]
    workspace: int  # each of cuBLAS's
    rules: TorchRules


def card_of(machine: Machine, gpu: Gpu | None, ordinal: int = 0) -> Card:
    """A GPU whose kind is unknown is taken to be an A100, as most work as that does."""
    capability = (gpu and machine.capability(gpu)) or _USUAL_CAPABILITY
    name, total = gpu.name if gpu else "no GPU", machine.tightest_memory(gpu).total
    cuda = need("torch").cuda
    if cuda.is_initialized() and cuda.get_allocator_backend() == "native":
        rules = torch_settings.rules_in_snapshot(cuda.memory._snapshot())
    else:
        rules = torch_settings.rules_in(os.environ)
    return Card(name, ordinal, total, capability, _workspace(capability), rules)


def _workspace(capability: tuple[int, int]) -> int:
    """As in torch's CublasHandlePool.cpp."""
    usual = ":4096:8" if capability[0] in (9, 10, 12) else ":4096:2:16:8"
    buffers = re.compile(":([0-9]{1,9}):([0-9]{1,9})").findall
    chosen = buffers(os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")) or buffers(usual)
    return sum(int(kib) * int(number) for kib, number in chosen) * MIB // 1024


def limit_of(machine: Machine, gpu: Gpu | None, room: int) -> float:
    """Where torch's allocator is refused, and so gives back its cache, if that is about `room`.

    Beside a neighbour and with no cap, nothing refuses it there: its cache takes the neighbour's
    bytes, so all that it would ever take has to fit.
    """
    if gpu is None or gpu.unified:
        return math.inf
    reading = machine.tightest_memory(gpu)
    ceilings = [reading.free - machine.context_estimate(gpu)]
    if not machine.simulated:
        exported = Adapter.cap_in(os.environ, reading.total)
        ceilings += [exported.limit] if exported else []
        for framework, ordinal in _frameworks.allocators_on(machine, gpu):
            under_cap = framework.usage(ordinal).under_cap
            if framework.name == "torch" and under_cap is not None:
                ceilings.append(under_cap)
    return room if min(ceilings) <= room + MARGIN + PAGE else math.inf
