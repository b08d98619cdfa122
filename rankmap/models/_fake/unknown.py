"""The number that `loss.item()` gives in a dry run."""

import dis
import math
import re
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

_DECIDES = re.compile("COMPARE_OP|JUMP_.*IF_(TRUE|FALSE)|UNARY_NOT")
# What code in C sees. It is finite, or a loop that guards against NaN would skip its steps, and it
# is no number that a program would have of its own.
STAND_IN = 0.7319462


class Unknown(float):
    """It can be summed, and is printed as nan, as logs need. Deciding anything by it fails."""

    refuse: Callable[[], NoReturn]

    def __new__(cls, refuse: Callable[[], NoReturn]) -> "Unknown":
        number = super().__new__(cls, STAND_IN)
        number.refuse = refuse
        return number

    def __format__(self, spec: str) -> str:
        return "nan"  # it may stand for an integer, whose formats a float refuses

    def __repr__(self) -> str:
        return "nan"

    def __reduce__(self) -> tuple[Any, ...]:
        return float, ("nan",)

    def _carry(self, *others: object) -> Any:
        return self if all(isinstance(each, int | float) for each in others) else NotImplemented

    def _decide(self, *_: object) -> Any:
        self.refuse()

    def __eq__(self, other: object) -> bool:
        """It is known to be finite, which json asks, and so do guards against NaN."""
        if other is not self and not (type(other) is float and math.isinf(other)):
            self.refuse()
        return other is self

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = float.__hash__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _carry
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _carry
    __pow__ = __rpow__ = __round__ = __pos__ = __deepcopy__ = _carry
    __bool__ = __int__ = __index__ = __trunc__ = __floor__ = __ceil__ = _decide
    __lt__ = __le__ = __gt__ = __ge__ = _decide


def decides_by_it(frame: FrameType) -> bool:
    """Whether the number that a frame is reading will be compared, as far as its code shows.

    `float(tensor)` can only give a plain float, which would be compared without complaint.
    """
    lines: defaultdict[int | None, list[dis.Instruction]] = defaultdict(list)
    line_at = {
        offset: line for start, end, line in frame.f_code.co_lines() for offset in range(start, end)
    }
    for instruction in dis.get_instructions(frame.f_code):
        lines[line_at.get(instruction.offset)].append(instruction)

    def names(line: list[dis.Instruction], action: str) -> set[Any]:
        used = (each.argval for each in line if each.opname.startswith(action))
        return {name for each in used for name in (each if type(each) is tuple else [each])}

    reached, holders = {frame.f_lineno}, set[Any]()
    while more := set().union(*(names(lines[each], "STORE") for each in reached)) - holders:
        holders |= more
        reached |= {n for n, line in lines.items() if n and holders & names(line, "LOAD")}
    return any(_DECIDES.search(each.opname) for line in reached for each in lines[line])
