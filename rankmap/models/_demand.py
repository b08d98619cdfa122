"""The room that a rank's model needs: its layers, its cache and its working memory."""

import inspect
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from rankmap._core.errors import whole_number
from rankmap._core.text import size
from rankmap.models import _packing
from rankmap.models._size import Sized
from rankmap.models._source import need

if TYPE_CHECKING:
    from rankmap.models._passes import Workload

MOST_TOKENS = 1 << 40


class Layer(NamedTuple):
    names: list[str]  # keys of a device map; the first is the one to show
    nbytes: int
    parameters: set[int]  # their ids


def layers_of(sized: Sized) -> list[Layer]:
    """The layers in the model's order. Parts that share a parameter make one layer."""
    whole = {
        kind
        for module in sized.module.modules()
        for kind in getattr(module, "_no_split_modules", None) or ()
    }
    groups: list[tuple[list[str], set[int]]] = []
    seen: set[int] = set()
    weightless: list[str] = []
    for name, parameters in _parts(sized.module, "", whole, listed=False):
        if not parameters and groups:
            groups[-1][0].append(name)
        elif not parameters:
            weightless.append(name)
        elif parameters.isdisjoint(seen):
            groups.append(([name], parameters))
        else:  # it joins the first group that it is tied to, and so do any others
            tied = [group for group in groups if group[1] & parameters]
            groups = [group for group in groups if group not in tied[1:]]
            names, held = tied[0]
            for more_names, more in (*tied[1:], ([name], parameters)):
                names += more_names
                held |= more
        seen |= parameters
    if not groups:
        return [Layer([""], 0, set())]
    groups[0][0].extend(weightless)
    return [Layer(names, sum(sized.nbytes[key] for key in ids), ids) for names, ids in groups]


def _parts(module: Any, name: str, whole: set[str], listed: bool) -> Iterator[tuple[str, set[int]]]:
    """Each part's name and its parameters' ids."""
    nn = need("torch").nn
    # Where the model names no classes to keep whole, the members of a list are its layers.
    unmarked = listed and not any(type(inner).__name__ in whole for inner in module.modules())
    if type(module).__name__ in whole or unmarked or not module._modules:
        yield name, set(map(id, module.parameters()))
        return
    prefix = f"{name}." if name else ""
    for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield prefix + key, {id(parameter)}
    for key, _ in module.named_buffers(recurse=False, remove_duplicate=False):
        yield prefix + key, set()
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    # named_children would skip a module that is registered under a second name.
    for key, child in module._modules.items():
        if child is not None:
            yield from _parts(child, prefix + key, whole, is_list)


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
        self.workload, self.context, self._on_cpu = workload, context, is_on_cpu
        self.needs = workload.needs(context, is_on_cpu) if workload else None
        extra = self.needs.cache + self.needs.overhang if self.needs else {}
        loads = tuple(layer.nbytes + extra.get(layer.names[0], 0) for layer in layers)
        self.load = _packing.Load(loads, self.overhead, self.needs.passing if self.needs else 0)
        self.nbytes = math.ceil(sum(loads) * self.overhead) + self.load.working

    def at(self, context: int) -> "Demand":
        return Demand(self.sized, self.layers, self.overhead, self.workload, context, self._on_cpu)

    def on_cpu(self) -> "Demand":
        return Demand(self.sized, self.layers, self.overhead, self.workload, self.context, True)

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
        return [*remarks, *filter(None, [self.overreach, self.chunking])]

    @property
    def overreach(self) -> str:
        limit = own_limit(self.sized) if self.workload else None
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
        needs = self.workload.needs(self.context, self._on_cpu, in_one_pass=True)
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


def demand_of(sized: Sized, overhead: float, context: int | None, batch: int) -> Demand:
    module, layers = sized.module, layers_of(sized)
    if context is None:
        return Demand(sized, layers, float(overhead))
    is_ours = isinstance(module, need("transformers").PreTrainedModel)
    if not is_ours or "input_ids" not in inspect.signature(module.forward).parameters:
        raise ValueError(
            "context needs a transformers model that takes tokens, and this is a "
            f"{type(module).__name__}.\nLeave context out, and set overhead."
        )
    from rankmap.models._passes import Workload

    homes = {part: layer.names[0] for layer in layers for part in layer.names}
    workload = Workload(sized, homes, batch, own_limit(sized))
    return Demand(sized, layers, float(overhead), workload, context)
