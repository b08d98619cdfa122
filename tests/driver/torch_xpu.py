"""Importing this gives torch the C functions that only its XPU build has, over Level Zero.

`torch.xpu`'s own Python code then runs. No tensor can be put on a GPU.
"""

import threading
from collections import defaultdict
from types import SimpleNamespace

import torch

from tests.driver import level_zero

current = threading.local()
fractions = defaultdict(lambda: 1.0)
reserved, allocated = defaultdict(int), defaultdict(int)
TOTAL = int(0.95 * (64 << 30))  # the driver keeps back a twentieth


def _properties(ordinal):
    uuid = SimpleNamespace(bytes=list(level_zero.uuid(ordinal)))
    return SimpleNamespace(uuid=uuid, total_memory=TOTAL)


def _stats(ordinal):
    held = {"all": {"current": reserved[ordinal], "peak": reserved[ordinal]}}
    return {"reserved_bytes": held, "allocated_bytes": {"all": {"current": allocated[ordinal]}}}


torch.version.cuda, torch.version.xpu = None, "20250302"
torch.xpu._get_device_properties = _properties
torch.xpu._lazy_seed_tracker.call_order = []
vars(torch._C).update(
    _has_xpu=True,
    _xpu_init=level_zero.devices,
    _xpu_getDeviceCount=lambda: len(level_zero.devices()),
    _xpu_getDevice=lambda: getattr(current, "ordinal", 0),
    _xpu_setDevice=lambda ordinal: setattr(current, "ordinal", ordinal),
    _xpu_memoryStats=_stats,
    _xpu_getMemoryFraction=fractions.__getitem__,
    _xpu_setMemoryFraction=lambda fraction, ordinal: fractions.__setitem__(ordinal, fraction),
)
