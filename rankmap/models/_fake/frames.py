"""The calls that are in progress in a traced step."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType

import torch

from rankmap._core.text import plain
from rankmap.models._fake.tracer import Tracer

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<frozen"


def callers() -> Iterator[FrameType]:
    """From the innermost, back to `Tracer.run`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Tracer.run.__code__:
        yield frame
        frame = frame.f_back


def outside_torch() -> list[FrameType]:
    return [
        each for each in callers() if not each.f_code.co_filename.startswith((_TORCH, _PACKAGE))
    ]


def line() -> str:
    """The line that called torch, and if that is in a library, the user's line that led there."""
    frames = outside_torch()
    own = [each for each in frames if not each.f_code.co_filename.startswith(_INSTALLED)]
    shown = dict.fromkeys([*frames[:1], *own[:1]])
    names = (f"{os.path.basename(each.f_code.co_filename)}:{each.f_lineno}" for each in shown)
    return plain(", called from ".join(names)) or "torch's own code"
