"""A stand-in for JAX's CUDA plugin, which needs a real GPU. It is installed under `jax_plugins`.

As the real one does, it reads the environment's options when JAX discovers it, and JAX's own
settings when the back end starts. Its devices compute nothing, but `take` allocates from a pool
that grows as XLA's BFC allocator does.
"""

import ctypes
from types import SimpleNamespace

from jax._src import xla_bridge
from jaxlib import xla_client

options, pools = {}, {}
cuda = ctypes.CDLL("libcuda.so.1")


class Pool:
    """One region of the whole limit if it preallocates, or else regions that double."""

    def __init__(self, ordinal):
        total = ctypes.c_size_t()
        assert cuda.cudaSetDevice(ordinal) == 0
        assert cuda.cuDeviceTotalMem_v2(ctypes.byref(total), ordinal) == 0
        self.limit = int(total.value * options.get("memory_fraction", 0.75))
        self.ordinal, self.spent, self.unused = ordinal, 0, []  # the last for each region
        self.next_region = self.limit if options.get("preallocate", True) else 2 << 20

    def stats(self):
        held = self.spent + sum(self.unused)
        return {"bytes_in_use": self.spent, "pool_bytes": held, "bytes_limit": self.limit}

    def take(self, nbytes):
        if max(self.unused, default=0) < nbytes:
            self._extend(nbytes)
        best = min(each for each in self.unused if each >= nbytes)
        self.unused[self.unused.index(best)] -= nbytes
        self.spent += nbytes

    def _extend(self, nbytes):
        has_doubled = nbytes > self.next_region
        while nbytes > self.next_region:
            self.next_region *= 2
        region = min(self.next_region, self.limit - self.stats()["pool_bytes"])
        block = ctypes.byref(ctypes.c_void_p())
        cuda.cudaSetDevice(self.ordinal)
        while region >= nbytes and cuda.cudaMalloc(block, ctypes.c_size_t(region)):
            region = region * 9 // 10
        if region < nbytes:
            raise RuntimeError(f"RESOURCE_EXHAUSTED: Out of memory while allocating {nbytes} bytes")
        self.next_region *= 1 if has_doubled else 2
        self.unused.append(region)


def take(nbytes):
    pools[min(pools)].take(nbytes)


class Client:
    platform = "gpu"

    def __init__(self):
        options.update(xla_bridge._options_from_jax_configs("cuda"))
        count = ctypes.c_int()
        assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
        ordinals = sorted(options.get("visible_devices", range(count.value)))
        pools.update((n, Pool(n)) for n in ordinals)
        self._devices = [
            SimpleNamespace(local_hardware_id=n, process_index=0, memory_stats=pools[n].stats)
            for n in ordinals
        ]

    def devices(self):
        return self._devices

    local_devices = devices

    def device_count(self):
        return len(self._devices)

    def process_index(self):
        return 0

    def process_count(self):
        return 1


def initialize():
    options.update(xla_client.generate_pjrt_gpu_plugin_options())
    xla_bridge.register_backend_factory("cuda", Client, priority=-1, fail_quietly=False)
