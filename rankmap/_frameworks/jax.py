"""JAX. It has no current device, and reads its settings once, when its back end starts."""

import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from rankmap._frameworks.base import Framework, Limit, Usage, fraction_of, number_in
from rankmap._node.machine import set_variables

_PLATFORMS = {"cuda": "cuda", "rocm": "rocm", "xpu": "oneapi"}  # by `Device.kind`
# JAX refuses to start with both. Older releases know only the first.
_FRACTIONS = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY = *_FRACTIONS, _PREALLOCATE
# Without this, jax.distributed.initialize would take the local rank for the ordinal.
_LOCAL_IDS = "JAX_LOCAL_DEVICE_IDS"
_EARLIER = "Call bind before JAX's first computation, or start the program with `rankmap exec"


@cache
def _plugins() -> str:
    """The names of the installed plugins, as JAX would find them. None is loaded."""
    folders = getattr(sys.modules.get("jax_plugins"), "__path__", [])
    names = [module.name for module in pkgutil.iter_modules(folders)]
    names += (point.value for point in entry_points(group="jax_plugins"))
    listed = os.environ.get("PJRT_NAMES_AND_LIBRARY_PATHS", "").split(",")
    return " ".join([*names, *(entry.partition(":")[0] for entry in listed)])


class Adapter(Framework):
    name = "jax"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._bridge: Any = sys.modules.get("jax._src.xla_bridge")  # None for a namesake
        # For each setting that rankmap has changed: its value now, and the one that the user left.
        self._changed: dict[str, tuple[Any, Any]] = {}

    def _users(self, name: str, now: Any) -> Any:
        """A setting's value, but for what rankmap did to it."""
        ours, before = self._changed.get(name, (now, now))
        return before if now == ours else now

    def _note(self, name: str, now: Any, value: Any, undo: ExitStack) -> None:
        undo.callback(self._changed.update, {name: self._changed.get(name, (now, now))})
        self._changed[name] = value, self._users(name, now)

    def _export(self, name: str, value: str, undo: ExitStack) -> None:
        self._note(name, os.environ.get(name), value, undo)
        set_variables(os.environ, {name: value}, undo)

    def owns(self, array: object) -> bool:
        return bool(self._bridge) and isinstance(array, self._module.Array)

    def join(self, parts: Sequence[Any]) -> Any:
        return self.copy(self._module.numpy.concatenate(list(parts)))

    def copy(self, array: Any) -> Any:
        """An array can't be overwritten, but a failure to compute it may show only now."""
        return self._module.block_until_ready(array)

    def kind(self) -> str:
        return next(filter(self.follows, _PLATFORMS), "cpu")

    def follows(self, kind: str) -> bool:
        if not self._bridge:
            return False
        platform = _PLATFORMS.get(kind, kind)
        allowed = self._users("jax_platforms", self._module.config.jax_platforms) or "gpu"
        if not {platform, "gpu"} & set(allowed.split(",")):
            return False
        return platform in _plugins() or platform in getattr(self._bridge, "_backend_factories", ())

    def use(self, ordinal: int) -> None:
        pass

    def _has_started(self) -> bool:
        return bool(self._bridge.backends_are_initialized())

    def gpus(self, kind: str) -> dict[int, Any]:
        """Its devices of that kind, by ordinal. This starts the back end."""
        self._module.devices()  # so that a failure to start isn't taken for a missing platform
        with suppress(RuntimeError):
            devices = self._module.local_devices(backend=_PLATFORMS.get(kind, kind))
            return {device.local_hardware_id: device for device in devices}
        return {}

    def _configure(self, name: str, value: object, undo: ExitStack) -> None:
        config = self._module.config
        self._note(name, config.values[name], value, undo)
        undo.callback(config.update, name, config.values[name])
        config.update(name, value)

    def _option(self) -> tuple[str, str]:
        """The setting that lists its GPUs, and that list."""
        name = f"jax_{_PLATFORMS[self.kind()]}_visible_devices"
        return name, str(self._module.config.values.get(name, ""))

    def keep_to(self, ordinals: Sequence[int], is_needed: bool, undo: ExitStack) -> str:
        if self.kind() == "cpu":
            return ""
        name, now = self._option()
        wanted = ",".join(map(str, ordinals))
        if self._users(name, now) != "all":
            return self._clash_with_its_cluster(now, ordinals)
        if now == "all" and not is_needed:
            return ""
        if self._has_started():
            if now == wanted or self.gpus(self.kind()).keys() == set(ordinals):
                return ""
            return (
                "JAX's back end has already started, so bind can't give it this rank's GPUs.\n"
                f"{_EARLIER}`."
            )
        platforms = self._users("jax_platforms", self._module.config.jax_platforms)
        self._configure("jax_platforms", platforms if ordinals else "cpu", undo)
        if ordinals:
            self._configure(name, wanted, undo)
            if not self._users(_LOCAL_IDS, os.environ.get(_LOCAL_IDS)):
                self._export(_LOCAL_IDS, wanted, undo)
        return ""

    def _clash_with_its_cluster(self, listed: str, ordinals: Sequence[int]) -> str:
        if not self._module.distributed.is_initialized() or not (listed and ordinals):
            return ""
        if str(ordinals[0]) in listed.split(","):
            return ""
        return (
            f"jax.distributed.initialize gave JAX the ordinal {listed}, but this rank's GPU has "
            f"{ordinals[0]}.\nCall bind before it."
        )

    def hold_to(self, limits: Sequence[Limit], undo: ExitStack) -> str:
        listed, cause = self._option()[1].replace(" ", "").split(","), ""
        # A plugin reads the fraction when JAX discovers it, which may be before it starts.
        if self._has_started() or getattr(self._bridge, "_plugins_registered", False):
            cause = f"its back end has already started.\n{_EARLIER} --limit-memory`"
        elif listed not in (["all"], [""]) and not {str(e.ordinal) for e in limits} & set(listed):
            cause = f"it was given GPU {','.join(listed)}, which isn't this rank's"
        elif os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
            cause = "XLA_PYTHON_CLIENT_ALLOCATOR=platform has no limit"
        if cause:
            return f"limit_memory can't cap JAX: {cause}."
        users = {name: self._users(name, os.environ.get(name)) or "" for name in _MEMORY}
        for name, value in self.exported(limits, users, "").items():
            self._export(name, value, undo)
        return ""

    @staticmethod
    def exported(limits: Sequence[Limit], env: Mapping[str, str], program: str) -> dict[str, str]:
        name, fraction = next(filter(env.get, _FRACTIONS), _FRACTIONS[0]), fraction_of(limits)
        own = env.get(name, "")
        if own and number_in(name, own, own) <= fraction:
            return {name: own}
        # Taking the whole share at once would leave cuBLAS and cuDNN no room beside the pool.
        return {name: f"{fraction:.6f}", _PREALLOCATE: env.get(_PREALLOCATE) or "false"}

    def usage(self, ordinal: int) -> Usage:
        device = self.gpus(self.kind()).get(ordinal) if self._has_started() else None
        stats = (device.memory_stats() if device else None) or {}
        spent, limit = stats.get("bytes_in_use", 0), stats.get("bytes_limit")
        held = max(spent, stats.get("pool_bytes", 0))
        peak = stats.get("peak_pool_bytes") or stats.get("peak_bytes_in_use")
        return Usage(held, held - spent, peak, max(0, limit - spent) if limit else None)
