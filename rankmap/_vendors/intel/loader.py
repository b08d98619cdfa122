"""What can be told of Level Zero in this process, without loading a driver."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache

from rankmap._core import files

_PCI = "/sys/bus/pci/devices"
_LOADER = "libze_loader.so.1"
_DRIVERS = "libze_intel_gpu.so.1,libze_intel_gpu_legacy1.so.1"


@cache
def is_installed() -> bool:
    """The loader loads no driver until it is started."""
    try:
        ctypes.CDLL(_LOADER)
    except OSError as error:
        # One that is there may fail only here, beside another library's older libstdc++.
        return not str(error).startswith((f"{_LOADER}:", f"Error loading shared library {_LOADER}"))
    return True


def gpus_on_the_bus() -> list[str]:
    """The PCI addresses of Intel's display controllers, which its compute cards count as too."""
    return [
        address
        for address in files.names(_PCI)
        if (files.read(f"{_PCI}/{address}/vendor") or "").startswith("0x8086")
        and (files.read(f"{_PCI}/{address}/class") or "").startswith("0x03")
    ]


def has_loaded_a_driver() -> bool:
    for name in filter(None, os.environ.get("ZE_ENABLE_ALT_DRIVERS", _DRIVERS).split(",")):
        with suppress(OSError):
            ctypes.CDLL(name, os.RTLD_NOLOAD)
            return True
    return False


def is_in_use_by_torch() -> bool:
    is_initialized = getattr(getattr(sys.modules.get("torch"), "xpu", None), "is_initialized", None)
    return bool(is_initialized and is_initialized())
