"""The few calls of the HIP library that making a GPU current needs."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from importlib.util import find_spec
from typing import Any

from rankmap._vendors.base import DriverError

OUT_OF_MEMORY = 2
_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")
# From hip_runtime_api.h.
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "hipGetErrorName": (c_int,),
    "hipGetDevice": (POINTER(c_int),),
    "hipSetDevice": (c_int,),
    "hipDeviceGetUuid": (c_char_p, c_int),
    "hipFree": (c_void_p,),
}


class Hip:
    """The library. Any call starts ROCm in this process."""

    def __init__(self) -> None:
        self._library = _load()
        for name, arguments in _ARGUMENTS.items():
            getattr(self._library, name).argtypes = arguments
        self._library.hipGetErrorName.restype = c_char_p

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise DriverError(f"{name} gave {self._library.hipGetErrorName(code).decode()}", code)

    def current(self) -> int:
        ordinal = c_int()
        self.call("hipGetDevice", byref(ordinal))
        return ordinal.value

    def uuid(self, ordinal: int) -> bytes:
        uuid = ctypes.create_string_buffer(16)
        self.call("hipDeviceGetUuid", uuid, ordinal)
        return uuid.raw


def _load() -> ctypes.CDLL:
    for path, mode in _candidates():
        with suppress(OSError):
            return ctypes.CDLL(path, mode)
    raise OSError("libamdhip64.so was not found, in torch, on the library path or in ROCM_PATH")


def _candidates() -> Iterator[tuple[str, int]]:
    """Each path to try, with its mode for dlopen. A HIP that is loaded already comes first."""
    yield from ((name, os.RTLD_NOLOAD) for name in _NAMES)
    # torch ships a HIP of its own. Had we loaded another, a later import would run on that one.
    if (torch := find_spec("torch")) and torch.origin:
        yield os.path.join(os.path.dirname(torch.origin), "lib", _NAMES[0]), os.RTLD_LOCAL
    yield from ((name, os.RTLD_LOCAL) for name in _NAMES)
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    yield os.path.join(rocm, "lib", _NAMES[0]), os.RTLD_LOCAL
