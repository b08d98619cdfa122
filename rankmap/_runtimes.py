"""Making a GPU current in CUDA's driver or in HIP, beneath any framework."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.util import find_spec

from rankmap._errors import BindError
from rankmap._frameworks import same_uuid
from rankmap._probe import amd, cuda, libcuda
from rankmap._probe.libcuda import Driver, DriverError
from rankmap._probe.machine import Machine
from rankmap._records import Gpu
from rankmap._text import host_name

_HIP_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")


def has_started(gpu: Gpu) -> bool:
    return amd.started() if gpu.kind == "rocm" else cuda.started() is not None


def make_current(machine: Machine, gpu: Gpu, ordinal: int, undo: ExitStack) -> None:
    """Open the GPU's primary context and make it this thread's."""
    try:
        (_in_hip if gpu.kind == "rocm" else _in_cuda)(gpu, ordinal, undo)
    except (DriverError, OSError) as error:
        code = getattr(error, "code", 0)
        if code == libcuda.OUT_OF_MEMORY:
            cause, fix = (
                "it is too full for a context",
                "Free its memory, or bind to another device",
            )
        elif code == libcuda.DEVICE_UNAVAILABLE or (code and machine.activity(gpu).exclusive):
            cause = "it is in exclusive mode, and another process has it"
            fix = "Run one rank for each GPU, or start MPS"
        else:
            cause, fix = "its driver library failed", "Check the driver's installation"
        raise BindError(f"Can't bind to {label(gpu)}: {cause} ({error}).\n{fix}.") from None


def confirm(who: str, reported: bytes, gpu: Gpu, ordinal: int) -> None:
    if not same_uuid(reported, gpu):
        raise BindError(
            f"{who}'s device {ordinal} has UUID {reported[:16].hex()}, but {label(gpu)} is "
            f"{gpu.uuid}.\nIt probably started under another mask: set the mask before any GPU "
            "library starts."
        )


def label(gpu: Gpu) -> str:
    return f"GPU {gpu.physical_index} on {host_name()}"


def _in_cuda(gpu: Gpu, ordinal: int, undo: ExitStack) -> None:
    driver = Driver()
    driver.call("cuInit", 0)
    found = driver.devices()[ordinal : ordinal + 1]
    confirm("CUDA", bytes.fromhex(found[0]["uuid"]) if found else b"?", gpu, ordinal)
    before = driver.current()
    context = driver.retain(ordinal)
    undo.callback(driver.release, ordinal)
    driver.call("cuCtxSetCurrent", context)
    undo.callback(driver.call, "cuCtxSetCurrent", before)


def _in_hip(gpu: Gpu, ordinal: int, undo: ExitStack) -> None:
    hip = _load_hip()
    hip.hipGetErrorName.restype = ctypes.c_char_p

    def call(name: str, *arguments: object) -> None:
        if code := getattr(hip, name)(*arguments):
            raise DriverError(f"{name} gave {hip.hipGetErrorName(code).decode()}", code)

    before, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    call("hipGetDevice", ctypes.byref(before))
    call("hipDeviceGetUuid", uuid, ordinal)
    confirm("HIP", uuid.raw, gpu, ordinal)
    call("hipSetDevice", ordinal)
    undo.callback(hip.hipSetDevice, before)
    call("hipFree", None)  # the usual way to open the context now


def _load_hip() -> ctypes.CDLL:
    for path, mode in _hip_candidates():
        with suppress(OSError):
            return ctypes.CDLL(path, mode)
    raise OSError("libamdhip64.so was not found, in torch, on the library path or in ROCM_PATH")


def _hip_candidates() -> Iterator[tuple[str, int]]:
    yield from ((name, os.RTLD_NOLOAD) for name in _HIP_NAMES)
    # torch ships a HIP of its own. Had we loaded another, a later import would run on that one.
    if (torch := find_spec("torch")) and torch.origin:
        yield os.path.join(os.path.dirname(torch.origin), "lib", _HIP_NAMES[0]), os.RTLD_LOCAL
    yield from ((name, os.RTLD_LOCAL) for name in _HIP_NAMES)
    yield (
        os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", _HIP_NAMES[0]),
        os.RTLD_LOCAL,
    )
