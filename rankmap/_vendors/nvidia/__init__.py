"""NVIDIA: NVML wherever it can answer, and the CUDA driver library for the rest."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from rankmap._core import files
from rankmap._core.errors import MemoryQueryError, NoDeviceError
from rankmap._core.records import (
    CONTEXT,
    EAGER_MODULES,
    Gpu,
    GpuStatus,
    Labels,
    Node,
    Reading,
    Signs,
    VisibleGpus,
)
from rankmap._core.text import host_name
from rankmap._vendors.base import BROKEN, TOO_FULL, DriverError, Vendor, cannot_bind, taken
from rankmap._vendors.masks import Mask, apply_masks, leading_number, means_none
from rankmap._vendors.nvidia import cuda, libcuda, mps, nvml, settings
from rankmap._vendors.nvidia.libcuda import Driver

_NCCL_ALLOWS_SLICES = "NCCL_MULTI_RANK_GPU_ENABLE"


class Nvidia(Vendor):
    kind = "cuda"
    labels = Labels(
        brand="NVIDIA",
        runtime="CUDA",
        device_prefix="cuda",
        uuid_prefixes=("GPU-", "MIG-"),
        mask=settings.MASK,
        library="NVML",
        tool="nvidia-smi",
        name_prefix="NVIDIA ",
        sharing_daemon="MPS",
        bus_order=f"{settings.ORDER}=PCI_BUS_ID",
        mpi_queries=("MPIX_Query_cuda_support",),
    )
    signs = Signs(
        pci_vendor=0x10DE,
        tool_device="nvml",
        runtime_device="cuda",
        uuid_key="NVIDIAUUID",
        device_file="/dev/nvidiactl",
    )
    precedence = 2
    cap_variable = settings.MPS_LIMIT
    can_synchronize = True

    def __init__(self) -> None:
        self._nvml, self._cuda = nvml.Nvml(), cuda.Cuda()
        self._caps = mps.Caps(self._cuda)

    def masks(self, env: Mapping[str, str]) -> list[Mask]:
        value = env.get(settings.MASK)
        if value is None:
            return []
        return [Mask(settings.MASK, value, settings.pick, means_none(value))]

    def isolating(
        self, gpus: Sequence[Gpu], node: Node, env: Mapping[str, str], has_daemon: bool
    ) -> dict[str, str | None]:
        # Many programs can't read a UUID there, and take a number for nvidia-smi's.
        by_place = dict(enumerate(node.gpus))
        is_in_place = all(by_place.get(gpu.physical_index) == gpu for gpu in gpus)
        if is_in_place and not has_daemon and settings.order_is_plain(node, env):
            return {settings.MASK: ",".join(str(gpu.physical_index) for gpu in gpus)}
        return {settings.MASK: ",".join(settings.in_full(gpu.uuid) for gpu in gpus)}

    def is_uuid_of(self, reported: bytes, gpu: Gpu) -> bool:
        known = (bytes.fromhex(cuda.digits(uuid)) for uuid in (gpu.uuid, gpu.parent) if uuid)
        # cupy reads the bytes as a C string: they stop at a zero, or run on past the end.
        return any(reported.startswith(own) or reported == own.partition(b"\0")[0] for own in known)

    def counts_by_bus(self, env: Mapping[str, str]) -> bool:
        return env.get(settings.ORDER) == "PCI_BUS_ID"

    def may_count_otherwise(self, node: Node) -> bool:
        return not settings.has_slices(node)

    def read_cap(self, value: str, gpu: Gpu, ordinal: int) -> tuple[int | None, list[str]]:
        return settings.mps_limit(value, gpu, ordinal)

    def context_estimate(self, node: Node, env: Mapping[str, str]) -> int:
        return CONTEXT + EAGER_MODULES if settings.loads_eagerly(node, env) else CONTEXT

    def dmem_region(self, gpu: Gpu) -> str:
        return "vidmem"

    def pool_of(self, node: Node, gpu: Gpu, own: Reading) -> Reading:
        """Under MIG, the compute instances of one GPU instance share its memory."""
        if not gpu.instance:
            return own
        instance = gpu.instance.partition("/")[0]
        like = (other for other in node.gpus if other.parent == gpu.parent)
        spans = tuple(other.uuid for other in like if other.instance.partition("/")[0] == instance)
        if instance == cuda.UNKNOWN_INSTANCE:  # slices of one size may then be the same memory
            instance = f"of {own.total} bytes"
        return own._replace(key=f"{gpu.parent}/{instance}", spans=spans)

    def collectives_refusal(
        self, gpu: Gpu, others: Sequence[Gpu], version: Callable[[], tuple[int, ...]]
    ) -> str:
        if all(other.card != gpu.card for other in others):
            return ""
        if os.environ.get(_NCCL_ALLOWS_SLICES, "").strip() == "1" and version() >= (2, 30):
            return ""
        return (
            "Some ranks are on slices of one card, which NCCL refuses.\nPass backend='gloo', or "
            f"with NCCL 2.30 or later set {_NCCL_ALLOWS_SLICES}=1."
        )

    def release_of(self, driver: str) -> int:
        return leading_number(driver.rpartition(" ")[2]) or 0

    def is_surely_here(self) -> bool:
        if not os.path.exists(self.signs.device_file):
            return False
        return os.path.exists("/dev/nvidia0") or bool(files.numbered_names("/dev/", "nvidia"))

    def survey(self) -> Node | None:
        """None where NVML shows no sign of a driver, since the node may be another vendor's."""
        try:
            node = self._nvml.survey()
        except (nvml.NotInstalledError, nvml.NotLoadedError):
            return None
        except nvml.NVMLError as error:
            return self._without_nvml(error)
        return node if node.gpus or node.fault else None

    def last_resort(self) -> Node | None:
        """Where NVML is missing, or says that no driver is loaded, CUDA may work all the same."""
        try:
            self._nvml.survey()
        except nvml.NVMLError as error:
            return self._without_nvml(error)
        return None

    def _without_nvml(self, failure: Exception) -> Node | None:
        """Survey through CUDA. If that finds no GPU either, a driver that is here is broken."""
        is_broken = not isinstance(failure, nvml.NotInstalledError)
        said = "CUDA's driver library isn't installed"
        if cuda.is_installed():
            try:
                if (node := self._cuda.survey()).gpus:
                    return node
                said = "CUDA finds no device"
            except DriverError as error:
                said = str(error)
                is_broken = is_broken or error.code != libcuda.STUB_LIBRARY
        if not is_broken:
            return None
        return Node(fault=f"{nvml.describe(failure)}, and {said}", kind="cuda")

    def order(self, node: Node, env: Mapping[str, str]) -> Sequence[Gpu]:
        is_plain = settings.order_is_plain(node, env) and not self.has_sharing_daemon(env)
        if is_plain or not node.gpus:
            return node.gpus
        return self._cuda.numbered_under(node, None, env)

    def visible_gpus(self, node: Node, env: Mapping[str, str]) -> VisibleGpus:
        """A child is started to ask CUDA only where the answer can't be worked out."""
        masks = self.masks(env)

        def apply(order: Sequence[Gpu], answer: Sequence[Gpu] | None = None) -> VisibleGpus:
            return apply_masks(masks, node, order, host_name(), self.labels, answer)

        if driver := self._cuda.started():
            # CUDA reads the mask once, so a later edit must not change our answer.
            gpus = self._cuda.started_with(node, driver)
            with suppress(NoDeviceError):
                if (visible := apply(node.gpus)).gpus == gpus:
                    return visible
            return VisibleGpus(gpus, "that CUDA started with")
        for mask in masks:
            if mask.hides_all:
                return mask.nothing_visible()
            if settings.has_slices(node):
                # What a process may see of several slices depends on the driver's release.
                return apply(node.gpus, self._cuda.numbered_under(node, mask.value, env))
            if settings.names_cards(mask.value) and not self.has_sharing_daemon(env):
                return apply(node.gpus)
        return apply(self.order(node, env))

    def memory(self, node: Node, gpu: Gpu) -> Reading | None:
        """Ask NVML, then this process's own context, and then a child's."""
        if gpu.unified:
            return None
        try:
            return self._nvml.memory(gpu)
        except nvml.NVMLError as error:
            tried = [nvml.describe(error)]
        try:
            if context := self._context(node, gpu):
                driver, ordinal = context
                total, free = driver.memory(ordinal)
                source = "CUDA, in this process's context"
                return Reading.from_free(gpu.uuid, total, free, None, source)
            tried.append("this process has no context on it")
        except DriverError as error:
            tried.append(f"in this process {error}")
        try:
            return self._cuda.child_memory(gpu)
        except DriverError as error:
            tried.append(f"in a child process {error}")
        raise MemoryQueryError(
            f"Nothing on {host_name()} gives the memory of GPU {gpu.physical_index} ({gpu.uuid}): "
            f"{'; '.join(tried)}.\nCheck nvidia-smi there."
        )

    def numa_nodes(self, coreless: Mapping[int, int]) -> set[int]:
        return self._nvml.numa_nodes(coreless)

    def status(self, gpu: Gpu) -> GpuStatus:
        return self._nvml.status(gpu)

    def quiet_memory(self, node: Node, gpu: Gpu) -> Reading | None:
        try:
            return None if gpu.unified else self._nvml.memory(gpu)
        except nvml.NVMLError:
            return None

    def holders(self, gpu: Gpu) -> dict[int, int | None] | None:
        return self._nvml.holders(gpu)

    def process_name(self, pid: int) -> str:
        return nvml.process_name(pid)

    def capability(self, gpu: Gpu) -> tuple[int, int] | None:
        return self._nvml.capability(gpu)

    def links(self, node: Node) -> dict[tuple[str, str], int]:
        return self._nvml.links(node.gpus)

    def has_sharing_daemon(self, env: Mapping[str, str]) -> bool:
        return settings.MPS_PIPES in env or os.access("/tmp/nvidia-mps/control", os.F_OK)

    def has_started(self) -> bool:
        return self._cuda.started() is not None

    def has_context(self, node: Node, gpu: Gpu) -> bool:
        return self._context(node, gpu) is not None

    def room_in_context(self, node: Node, gpu: Gpu) -> int | None:
        """An MPS daemon can cap its clients with no variable in their environment."""
        if gpu.unified:
            return None
        with suppress(DriverError):  # a context that is broken has no room to ask about
            if context := self._context(node, gpu):
                driver, ordinal = context
                return Reading.from_free(gpu.uuid, *driver.memory(ordinal), None, "").free
            if self.has_sharing_daemon(os.environ) and (reading := self.quiet_memory(node, gpu)):
                return self._caps.room(gpu, reading.free)
        return None

    def _context(self, node: Node, gpu: Gpu) -> tuple[Driver, int] | None:
        driver = self._cuda.started()
        if driver and gpu in (gpus := self._cuda.started_with(node, driver)):
            ordinal = gpus.index(gpu)
            if driver.context_state(ordinal):
                return driver, ordinal
        return None

    def may_be_open(self, ordinal: int | None = None) -> bool:
        if not (driver := self._cuda.started()):
            return False
        return bool(driver.open_contexts() if ordinal is None else driver.context_state(ordinal))

    def make_current(self, gpu: Gpu, ordinal: int, undo: ExitStack) -> None:
        try:
            driver = Driver()
            driver.call("cuInit", 0)
            found = driver.devices()[ordinal : ordinal + 1]
            self.confirm("CUDA", bytes.fromhex(found[0]["uuid"]) if found else b"?", gpu, ordinal)
            before, context = driver.current(), driver.retain(ordinal)
            undo.callback(driver.release, ordinal)
            driver.call("cuCtxSetCurrent", context)
            undo.callback(driver.call, "cuCtxSetCurrent", before)
        except (DriverError, OSError) as error:
            code = getattr(error, "code", 0)
            if code == libcuda.OUT_OF_MEMORY:
                raise cannot_bind(gpu, error, *TOO_FULL) from None
            is_taken = code == libcuda.DEVICE_UNAVAILABLE or (code and self.status(gpu).exclusive)
            raise cannot_bind(gpu, error, *(taken(self.labels) if is_taken else BROKEN)) from None

    def current_ordinal(self) -> int:
        driver = self._cuda.started()
        return driver.current_ordinal() if driver else 0

    def inside(self, ordinal: int) -> AbstractContextManager[None]:
        return (self._cuda.started() or Driver()).inside(ordinal)

    def synchronize(self) -> None:
        if driver := self._cuda.started():
            driver.synchronize()
