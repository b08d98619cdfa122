"""The real machine: which probe answers which question."""

import os
from collections.abc import Mapping, Sequence

from rankmap._errors import MemoryQueryError, NoDeviceError
from rankmap._probe import cuda, libcuda, nvml
from rankmap._probe.libcuda import Driver, DriverError
from rankmap._probe.machine import Machine
from rankmap._records import Activity, Gpu, Node, Reading, View
from rankmap._rules import masks
from rankmap._text import host_name, setting

_MPS_PIPES = "CUDA_MPS_PIPE_DIRECTORY"


class LiveMachine(Machine):
    simulated = False

    def __init__(self) -> None:
        super().__init__(os.environ)
        self._node: Node | None = None
        self._started_with: tuple[Gpu, ...] | None = None
        self._answers: dict[tuple[str | None, ...], tuple[Gpu, ...]] = {}
        self._last_view: tuple[object, View] | None = None

    def node(self) -> Node:
        if self._node is None:
            node = self._survey()
            if node.fault:
                return node  # not kept, since it may be mended
            self._node = node
        return self._node

    def _survey(self) -> Node:
        failure = None
        try:
            node = nvml.survey()
            if node.gpus or node.fault:
                return node
        except nvml.NVMLError as error:
            failure = error
        if failure is None or nvml.is_absent(failure) or nvml.is_unloaded(failure):
            from rankmap._probe import amd

            node = amd.survey()
            if node.driver or failure is None:
                return node
        said = "CUDA's driver library isn't installed"
        if cuda.is_installed():
            try:
                if (node := cuda.survey()).gpus:
                    return node
                said = "CUDA finds no device"
            except DriverError as error:
                said = str(error)
                if error.code != libcuda.STUB_LIBRARY:
                    return Node(fault=f"{nvml.describe(failure)}, and {said}")
        if nvml.is_absent(failure):
            return Node()
        return Node(fault=f"{nvml.describe(failure)}, and {said}")

    def uses_mps(self) -> bool:
        return _MPS_PIPES in self.env or os.access("/tmp/nvidia-mps/control", os.F_OK)

    def order(self, env: Mapping[str, str]) -> Sequence[Gpu]:
        node = self.node()
        if not node.gpus or node.gpus[0].kind != "cuda":
            return node.gpus
        if masks.order_is_plain(node, env) and not self.uses_mps():
            return node.gpus
        return self._ask_driver(None, env.get(masks.ORDER))

    def view(self) -> View:
        driver = cuda.started()
        key = (driver, self.uses_mps(), *map(self.env.get, masks.VARIABLES))
        last = self._last_view
        if last is None or last[0] != key:
            last = self._last_view = key, self._frozen_view(driver) if driver else self._view()
        return last[1]

    def _view(self) -> View:
        mask = self.env.get(masks.CUDA)
        if masks.hidden_on_purpose(mask) and masks.HIP not in self.env:
            return masks.view(Node(), (), self.env, host_name())  # whatever state the driver is in
        node = self.node()
        if mask is not None and masks.has_slices(node):
            # What a process may see of several slices depends on the driver's release.
            answer = self._ask_driver(mask, self.env.get(masks.ORDER))
            return masks.view(node, node.gpus, self.env, host_name(), answer)
        settled = masks.names_cards(mask) and not self.uses_mps()
        order = node.gpus if settled else self.order(self.env)
        return masks.view(node, order, self.env, host_name())

    def _frozen_view(self, driver: Driver) -> View:
        # CUDA reads the mask once, so a later edit must not change our answer.
        gpus = self._gpus_of(driver)
        try:
            view = masks.view(self.node(), self.node().gpus, self.env, host_name())
            if view.gpus == gpus:
                return view
        except NoDeviceError:
            pass
        return View(gpus, "that CUDA started with")

    def _gpus_of(self, driver: Driver) -> tuple[Gpu, ...]:
        if self._started_with is None:
            try:
                self._started_with = cuda.match(driver.devices(), self.node())
            except DriverError as error:
                raise self._no_order(error) from None
        return self._started_with

    def _ask_driver(self, mask: str | None, order: str | None) -> tuple[Gpu, ...]:
        key = mask, order, self.env.get(_MPS_PIPES)
        if key not in self._answers:
            try:
                self._answers[key] = cuda.match(cuda.devices_under(mask, order), self.node())
            except DriverError as error:
                raise self._no_order(error) from None
        return self._answers[key]

    def _no_order(self, error: DriverError) -> NoDeviceError:
        return NoDeviceError(
            f"Only the CUDA driver knows how it numbers the GPUs on {host_name()}, and {error}.\n"
            f"Check nvidia-smi there, or set {setting(masks.CUDA, '')} to run on the CPU."
        )

    def _context(self, gpu: Gpu) -> tuple[Driver, int] | None:
        if (driver := cuda.started()) and gpu in (gpus := self._gpus_of(driver)):
            ordinal = gpus.index(gpu)
            if driver.context_state(ordinal):
                return driver, ordinal
        return None

    def has_context(self, gpu: Gpu) -> bool:
        if gpu.kind == "rocm":  # HIP can't be asked without starting it
            return self.bound is not None and self.bound.gpu == gpu
        return self._context(gpu) is not None

    def memory(self, gpu: Gpu) -> Reading | None:
        if gpu.kind == "rocm":
            from rankmap._probe import amd

            self.node()
            return amd.memory(gpu)
        if gpu.unified:
            return None
        try:
            return nvml.memory(gpu)
        except nvml.NVMLError as error:
            tried = [nvml.describe(error)]
        try:
            if context := self._context(gpu):
                return cuda.own_memory(context[0], gpu, context[1])
            tried.append("this process has no context on it")
        except DriverError as error:
            tried.append(f"in this process {error}")
        try:
            return cuda.child_memory(gpu)
        except DriverError as error:
            tried.append(f"in a child process {error}")
        raise MemoryQueryError(
            f"Nothing on {host_name()} gives the memory of GPU {gpu.physical_index} ({gpu.uuid}): "
            f"{'; '.join(tried)}.\nCheck nvidia-smi there."
        )

    def activity(self, gpu: Gpu) -> Activity:
        if gpu.kind == "rocm":
            from rankmap._probe import amd

            return amd.activity(gpu)
        return nvml.activity(gpu)
