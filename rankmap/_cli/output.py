"""Printing for people. Text from outside is never markup, and a log gets no colour."""

import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from rankmap import _vendors
from rankmap._core.text import plain
from rankmap._job import launcher_table
from rankmap._placement.process import PROCESS


def short_name(kind: str, name: str) -> str:
    """A GPU's name without its brand, where the model is enough to know it by."""
    return name.removeprefix(_vendors.of(kind).labels.name_prefix)


class Screen:
    def __init__(self) -> None:
        # Open MPI gives a rank a terminal even when its own output goes to a log.
        is_terminal = False if launcher_table.present(PROCESS.job.variables()) else None
        # Long lines stay whole, so that a log can be searched.
        self._console = Console(soft_wrap=True, force_terminal=is_terminal)

    def line(self, text: str = "", label: str = "", style: str = "") -> None:
        self._console.print(Text.assemble((label, style), plain(text)))

    def block(self, lines: Iterable[str]) -> None:
        sys.stdout.write("".join(f"{plain(line)}\n" for line in lines))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        cells = [list(header), *([plain(cell) for cell in row] for row in rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            padded = map(set_cell_size, row, widths)
            self.line(label="  ".join(padded).rstrip(), style="bold" if row is cells[0] else "")
