"""What a step is, and what each of its processes can do."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pynvml

import rankmap
from rankmap import _frameworks, _vendors

MIB = 1 << 20
BOTH = "torch", "cupy"
# By how much two of the driver's figures may differ: about 7 MiB of each context is charged to no
# process, and a share is rounded to pages.
SLACK = 16 * MIB
UNLISTED = "the driver doesn't tell a process's own use here"


def step(ranks=1, frameworks=(None,), needs=(), all_gpus=False, env=None, is_slow=False):
    """Make a function a step. It is run once for each of `frameworks`, and returns what it found.

    `needs` names modules, programs, "mpirun" and "kernels". It sees one GPU, or `all_gpus`. A step
    that `is_slow` gets twice the time: it may be the first to import a library, or does so often.
    """

    def describe(function):
        function.frameworks, function.needs = frameworks, needs
        function.facts = {"ranks": ranks, "all_gpus": all_gpus, "env": env or {}}
        function.facts["is_slow"] = is_slow
        return function

    return describe


def output_of(*command, **options):
    """What a command prints. That is also this step's output, which a failure shows."""
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
    print(done.stdout, flush=True)
    assert done.returncode == 0, f"{command} ended with status {done.returncode}"
    return done.stdout


def rankmap_command(*words):
    return output_of(sys.executable, "-m", "rankmap", *words)


def title_of(*command):
    """The title of `check --allocate` on two ranks. gloo and NCCL may print lines before it."""
    titles = [line for line in output_of(*command).splitlines() if line.startswith("2 ranks")]
    assert titles and "every GPU share allocated" in titles[0], titles
    return titles[0]


class Rank:
    """One process of a step. Without MPI, ranks wait for each other through files."""

    def __init__(self, options, ranks):
        self.comm, self.rank = None, int(os.environ.get("RANK", 0)) if ranks > 1 else 0
        self.folder, self.kernels, self._barriers = Path(options.folder), not options.no_kernels, 0
        self.name, self.ranks = options.framework, ranks
        self.library = self.name and import_module(self.name)
        if options.mpi:
            from mpi4py import MPI

            self.comm, self.rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
            assert self.comm.size == 2, f"the world has {self.comm.size} ranks"

    def barrier(self):
        self._barriers += 1
        (self.folder / f"{self._barriers}-{self.rank}").touch()
        for rank in range(self.ranks):
            while not (self.folder / f"{self._barriers}-{rank}").exists():
                time.sleep(0.02)

    def empty(self, nbytes):
        if self.name == "cupy":
            return self.library.empty(nbytes, "uint8")
        return self.library.empty(nbytes, dtype=self.library.uint8, device="cuda")

    def current(self):
        """The framework's current device: its ordinal, and its UUID's bytes."""
        gpu = self.library.cuda
        ordinal = gpu.runtime.getDevice() if self.name == "cupy" else gpu.current_device()
        return ordinal, self.framework().uuid(ordinal)

    def framework(self):
        return next(each for each in _frameworks.imported() if each.name == self.name)

    def is_on(self, device):
        return _vendors.of(device.kind).is_uuid_of(self.current()[1], device._assignment.gpu)

    def share(self):
        """What this rank may allocate. Two ranks call it together, and neither goes on alone."""
        self.barrier()
        share = rankmap.nbytes_avail_mapper(self.comm)["device"]
        self.barrier()
        assert share > 0, "the share is 0"
        return share

    def cannot_allocate(self, nbytes):
        """Whether that fails. An error that doesn't mean a lack of memory passes through."""
        try:
            self.empty(nbytes)
        except Exception as error:
            if not rankmap.is_oom(error):
                raise
            return True
        return False

    def is_listed(self):
        """Whether NVML tells this process's bytes, once it has a context.

        A container may be shown the host's pids, and gVisor shows pid 1 for all. This asks NVML
        itself, so that a step doesn't take rankmap's word for what can be known.
        """
        card = pynvml.nvmlDeviceGetHandleByIndex(rankmap.physical_device().physical_index)
        with suppress(pynvml.NVMLError):
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            return any(each.pid == os.getpid() and each.usedGpuMemory for each in listed)
        return False

    def program(self, code):
        """The command for another Python, in which `empty(nbytes)` allocates with the framework."""
        options = ", device='cuda'" if self.name == "torch" else ""
        start = f"import os, rankmap, {self.name} as library\n"
        start += f"def empty(nbytes): return library.empty(nbytes, dtype=library.uint8{options})\n"
        return sys.executable, "-c", start + textwrap.dedent(code)
