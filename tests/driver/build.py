"""Compile the stand-in libraries."""

import os
import subprocess
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent


def build(folder):
    """Put each library in a folder of its own, so that a machine can lack any of them."""
    wheels = Path(sysconfig.get_path("purelib"), "nvidia")
    # cudaDeviceProp differs between toolkits, so it comes from the one that this Python uses.
    toolkit = next(wheels.glob("*/include/driver_types.h")).parent
    for name, library, sources in (
        ("nvml", "libnvidia-ml.so.1", ["nvml.c", "machine.c"]),
        ("cuda", "libcuda.so.1", ["cuda.c", "runtime.c", "cublas.c", "nccl.c", "machine.c"]),
        ("hip", "libamdhip64.so", ["hip.c", "machine.c"]),
        ("ze", "libze_intel_gpu.so.1", ["level_zero.c", "machine.c"]),
        ("old_ze", "libze_loader.so.1", ["level_zero.c", "machine.c"]),
        ("sysroot", "libsysroot.so", ["sysroot.c"]),
    ):
        (folder / name).mkdir()
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-O1", "-w", "-Wl,-Bsymbolic"]
        command += [f"-Wl,-soname,{library}", f"-I{HERE / 'include'}", f"-I{toolkit}"]
        command += ["-DOLD_LOADER"] * (name == "old_ze")
        command += ["-o", folder / name / library, *(HERE / source for source in sources)]
        subprocess.run([*command, "-ldl", "-lpthread"], check=True)
    return folder
