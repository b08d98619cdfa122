"""A stand-in for JAX's CUDA plugin, which needs a real GPU. It is installed under `jax_plugins`.

As the real one does, it reads the environment's options when JAX discovers it, and JAX's own
settings when the back end starts. Its devices compute nothing.
"""

import ctypes
from types import SimpleNamespace

from jax._src import xla_bridge
from jaxlib import xla_client

options = {}


class Client:
    platform = "gpu"

    def __init__(self):
        options.update(xla_bridge._options_from_jax_configs("cuda"))
        cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
        # Until something is allocated, XLA's statistics have no pool.
        self.stats = {"bytes_in_use": 0, "peak_bytes_in_use": 0}
        self._devices = [
            SimpleNamespace(local_hardware_id=n, process_index=0, memory_stats=self.stats.copy)
            for n in sorted(options.get("visible_devices", range(count.value)))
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
