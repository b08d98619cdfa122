"""Writing a picture. It needs the `plot` extra."""

import io
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from rankmap._core import files


def save(figure: Figure, path: str) -> None:
    picture, kind = io.BytesIO(), path[-3:].lower()
    # Text stays text, and the same plan gives the same file.
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "rankmap"}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        metadata = {"Date": None, "Creator": None} if kind == "svg" else None
        dots = min(130, 16_000 / max(figure.get_size_inches()))
        figure.savefig(picture, format=kind, dpi=dots, metadata=metadata, facecolor="white")
    files.write_whole(path, picture.getvalue())
