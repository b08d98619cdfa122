"""A picture of a step's need against its size, with the trials and the share."""

from typing import Any

import numpy
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from rankmap._core.pictures import save
from rankmap._core.text import size
from rankmap._sizing.demand import Demand, Room, ask_for_memray
from rankmap._sizing.explanation import own_limit, parts_of

_POINTS = 60
_NEED, _SHARE = "#0072b2", "#d55e00"


def draw(demand: Demand, room: Room, path: str) -> None:
    limit = own_limit(demand, room)
    end = max(1.25 * (limit or 0), 2 * demand.sizes[-1])
    sizes = sorted({round(n) for n in numpy.geomspace(demand.sizes[0], end, _POINTS)})
    needs = [demand.at(n, room) for n in sizes]
    parts = {name: tiers for name, tiers in parts_of(demand, room).items() if name in needs[0]}
    if not parts:
        ask_for_memray()
    figure = Figure((5.5 * len(parts) + 1, 4.5), layout="constrained")
    panels: Any = figure.subplots(1, len(parts), squeeze=False)
    for axes, (name, tiers) in zip(panels[0], parts.items(), strict=True):
        share = room.device if name == "device" else room.host
        seen = numpy.sum([tier.trials for tier in tiers], axis=0)
        curve = [float(max(1, need[name])) for need in needs]
        axes.plot(sizes, curve, color=_NEED, label="predicted, with the allocator's cache")
        axes.plot(demand.sizes, seen.clip(1), "o", color="black", label="in use in the trials")
        axes.axhline(max(1, share), color=_SHARE, label=f"share: {size(share)}")
        if limit:
            axes.axvline(limit, color="grey", linestyle=":", label=f"largest that fits: {limit}")
        _label(axes, name, end / demand.sizes[0])
    save(figure, path)


def _label(axes: Any, name: str, span: float) -> None:
    axes.set(xscale="log", xlabel="size n", title=f"This rank's need of the {name}")
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 100 else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda n, _: f"{n:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda n, _: size(int(n)).replace(".0", "")))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize=9, framealpha=1)
