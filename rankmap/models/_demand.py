"""The room that a rank's model needs: its layers, its cache and its working memory."""

import inspect
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from rankmap._core.errors import whole_number
from rankmap._core.text import size
from rankmap._node.machine import Machine
from rankmap._placement.device import Device
from rankmap.models import _packing
from rankmap.models._layers import Layer, homes_of, layers_of
from rankmap.models._size import Sized
from rankmap.models._source import need

if TYPE_CHECKING:
    from rankmap.models._passes import Workload

MOST_TOKENS = 1 << 40


class Demand:
    """The weights times `overhead`; or with a workload the weights, the cache and a pass."""

    def __init__(
        self,
        sized: Sized,
        layers: Sequence[Layer],
        overhead: float,
        workload: "Workload | None" = None,
        context: int = 0,
        is_on_cpu: bool = False,
    ) -> None:
        self.sized, self.layers, self.overhead = sized, layers, 1.0 if workload else overhead
        self.workload, self.context, self.is_on_cpu = workload, context, is_on_cpu
        self.needs = workload.needs(context, is_on_cpu) if workload else None
        extra = self.needs.cache + self.needs.overhang if self.needs else {}
        loads = tuple(layer.nbytes + extra.get(layer.names[0], 0) for layer in layers)
        self.load = _packing.Load(loads, self.overhead, self.needs.passing if self.needs else 0)
        self.nbytes = math.ceil(sum(loads) * self.overhead) + self.load.working

    def at(self, context: int) -> "Demand":
        return Demand(
            self.sized, self.layers, self.overhead, self.workload, context, self.is_on_cpu
        )

    def on_cpu(self) -> "Demand":
        return Demand(self.sized, self.layers, self.overhead, self.workload, self.context, True)

    def tried(
        self, machine: Machine, homes: Sequence[Device] | None, rooms: Mapping[Device, int]
    ) -> "Demand":
        """Once its layers have these homes, or none. If they don't hold it, it has another load."""
        return self

    def beyond_the_load(self, homes: Sequence[Device]) -> dict[str, int]:
        """By UUID, what a claim must cover besides."""
        return {}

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
        return [*remarks, *filter(None, [self.overreach, self.chunking, self.scope])]

    @property
    def scope(self) -> str:
        if self.context:
            return ""
        return (
            f"the {self.overhead:g} covers loading and short prompts only, not a long context or "
            "training"
        )

    @property
    def overreach(self) -> str:
        limit = own_limit(self.sized) if self.context else None
        if limit is None or self.context <= limit:
            return ""
        return f"the context is {self.context:,} tokens, but the model was made for {limit:,}"

    @property
    def chunking(self) -> str:
        chunk = self.needs and self.needs.chunk
        advice = f"a prompt of over {chunk} tokens needs generate(prefill_chunk_size={chunk})"
        return advice if chunk else ""

    def holds_in_one_pass(self, rooms: Sequence[int]) -> bool:
        if not (self.workload and self.chunking):
            return True
        needs = self.workload.needs(self.context, self.is_on_cpu, in_one_pass=True)
        held = self.sized.total + needs.cache.total() + needs.overhang.total()
        return held + needs.passing * len(rooms) <= sum(rooms)

    @property
    def cures(self) -> str:
        last = "a shorter context, a smaller batch" if self.needs else "a lower overhead"
        return f"Use a narrower dtype, fewer bits, {last}"


def check_overhead(overhead: Any) -> None:
    if isinstance(overhead, bool) or not isinstance(overhead, Real):
        raise TypeError(f"overhead is {overhead!r}; it must be a number such as 1.5.")
    if not 1 <= float(overhead) <= 1e6:
        raise ValueError(
            f"overhead is {overhead}; it multiplies the model's size, so it must be at least 1 "
            "(and at most a million). For 20% more, pass 1.2."
        )


def check_workload(context: Any, batch: Any) -> tuple[int | None, int]:
    batch = whole_number("batch", batch, 1)
    if context is None:
        if batch != 1:
            raise ValueError(f"batch is {batch}, which counts only with a context.\nGive both.")
        return None, batch
    context = whole_number("context", context, 1)
    if context * batch > MOST_TOKENS:
        raise ValueError(f"context is {context} and batch is {batch}: too many tokens to be meant.")
    return context, batch


def own_limit(sized: Sized) -> int | None:
    """The longest context that the model was made for, if its config says."""
    config = sized.module.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "linear", "dynamic"):  # these stretch the positions
        trained = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(trained * (rope.get("factor") or 1)))
    return limit


def require_tokens(module: Any, user: str, cure: str) -> None:
    is_ours = isinstance(module, need("transformers").PreTrainedModel)
    if not is_ours or "input_ids" not in inspect.signature(module.forward).parameters:
        raise ValueError(
            f"{user} needs a transformers model that takes tokens, and this is a "
            f"{type(module).__name__}.\n{cure}."
        )


def demand_of(sized: Sized, overhead: float, context: int | None, batch: int) -> Demand:
    layers = layers_of(sized)
    if context is None:
        return Demand(sized, layers, float(overhead))
    require_tokens(sized.module, "context", "Leave context out, and set overhead")
    from rankmap.models._passes import Workload

    workload = Workload(sized, homes_of(layers), batch, own_limit(sized))
    return Demand(sized, layers, float(overhead), workload, context)
