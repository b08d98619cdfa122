"""The real machine, for a command that must say so when the GPU driver hangs."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from rankmap import _vendors
from rankmap._cli.arguments import complain
from rankmap._core.children import TimedOutError, call_within
from rankmap._core.errors import NoDeviceError
from rankmap._core.records import Gpu, GpuStatus, Host, Node, Reading, VisibleGpus
from rankmap._core.text import host_name
from rankmap._node.live import LiveMachine
from rankmap._node.machine import Occupancy

_T = TypeVar("_T")
SECONDS = 40  # above the time that a vendor gives a child process, whose error says more


class GuardedMachine(LiveMachine):
    """Each question to the driver has a timeout, and after one has passed no more are asked."""

    def __init__(self) -> None:
        super().__init__()
        self.hang = ""  # the error's text, once a call has not come back
        self._asker = threading.current_thread()

    def _ask(self, question: Callable[..., _T], *arguments: Any) -> _T:
        if threading.current_thread() is not self._asker:
            return question(*arguments)  # one question has led to another
        if not self.hang:
            with suppress(TimedOutError):
                return call_within(SECONDS, question, *arguments)
            labels = _vendors.of(self._node.kind if self._node else "").labels
            self.hang = (
                f"The GPU driver on {host_name()} hangs: {labels.library} gave no answer in "
                f"{SECONDS} s.\nCheck {labels.tool} there, and have the node reset or leave it out."
            )
        raise NoDeviceError(self.hang)

    def node(self) -> Node:
        return self._node or self._ask(super().node)

    def order(self, env: Mapping[str, str]) -> Sequence[Gpu]:
        return self._ask(super().order, env)

    def visible_gpus(self) -> VisibleGpus:
        return self._ask(super().visible_gpus)

    def memory(self, gpu: Gpu) -> Reading | None:
        return self._ask(super().memory, gpu)

    def status(self, gpu: Gpu) -> GpuStatus:
        return self._ask(super().status, gpu)

    def occupancy(self, gpu: Gpu) -> Occupancy:
        return self._ask(super().occupancy, gpu)

    def capability(self, gpu: Gpu) -> tuple[int, int] | None:
        return self._ask(super().capability, gpu)

    def links(self) -> Mapping[tuple[str, str], int]:
        return self._ask(super().links)

    def host(self) -> Host:
        """It may ask the driver which NUMA nodes are GPUs. The other ranks need this one's part."""
        return Host([], []) if self.hang else self._ask(super().host)


@contextmanager
def or_else_exit(seconds: float, complaint: str) -> Iterator[None]:
    """For a step that must run in this thread, and may be stuck in the driver."""
    timer = threading.Timer(seconds, lambda: os._exit(complain("check", complaint, 1)))
    with suppress(RuntimeError):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
