"""The room that a rank's model needs, and how messages say so."""

import math
from collections.abc import Sequence

from rankmap._core.text import size
from rankmap._rules import packing
from rankmap._rules.workload import Workload
from rankmap.models._layers import Layer
from rankmap.models._size import Sized


class Demand:
    """The weights times `overhead`; or with a workload the weights, the cache and a pass."""

    def __init__(
        self,
        sized: Sized,
        layers: Sequence[Layer],
        overhead: float,
        workload: Workload | None = None,
        context: int = 0,
        batch: int = 1,
    ) -> None:
        self.sized, self.layers, self.overhead = sized, layers, 1.0 if workload else overhead
        self.workload, self.context, self.batch = workload, context, batch
        self.needs = needs = workload.needs(context, batch) if workload else None
        extra = needs.cache + needs.overhang if needs else {}
        loads = tuple(layer.nbytes + extra.get(layer.names[0], 0) for layer in layers)
        self.request = packing.Request(loads, self.overhead, (), needs.passing if needs else 0)
        self.nbytes = math.ceil(sum(loads) * self.overhead) + self.request.working

    def at(self, context: int) -> "Demand":
        return Demand(self.sized, self.layers, self.overhead, self.workload, context, self.batch)

    def on_cpu(self) -> "Demand":
        workload = self.workload and self.workload.on_cpu()
        return Demand(self.sized, self.layers, self.overhead, workload, self.context, self.batch)

    @property
    def arithmetic(self) -> str:
        weights = f"{'an estimated ' if self.sized.is_estimate else ''}{size(self.sized.total)}"
        if self.needs is None:
            return f"{weights} x {self.overhead:g} = {size(self.nbytes)}"
        return (
            f"{weights} of weights + {size(self.needs.cache.total())} of cache + an estimated "
            f"{size(self.needs.working)} of working memory = {size(self.nbytes)}"
        )

    @property
    def remarks(self) -> list[str]:
        remarks = [f"the weights' size is {self.sized.remark}"] if self.sized.remark else []
        return [*remarks, *filter(None, [self.chunking])]

    @property
    def chunking(self) -> str:
        chunk = self.needs and self.needs.chunk
        advice = f"a prompt of over {chunk} tokens needs generate(prefill_chunk_size={chunk})"
        return advice if chunk else ""

    def holds_in_one_pass(self, rooms: Sequence[int]) -> bool:
        if not (self.workload and self.chunking):
            return True
        needs = self.workload.needs(self.context, self.batch, in_one_pass=True)
        held = self.sized.total + needs.cache.total() + needs.overhang.total()
        return held + needs.passing * len(rooms) <= sum(rooms)

    @property
    def cures(self) -> str:
        last = "a shorter context, a smaller batch" if self.needs else "a lower overhead"
        return f"Use a narrower dtype, fewer bits, {last}"
