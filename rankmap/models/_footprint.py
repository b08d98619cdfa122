"""What a model needs besides its weights, for a number of sequences of some length."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_SHORTEST_CHUNK = 4096


class Cached(NamedTuple):
    """The bytes of one tensor of one sequence's cache."""

    layer: str
    fixed: int
    per_token: int
    window: int  # 0 if it keeps every token


class Moment(NamedTuple):
    """What a forward pass over one sequence holds at some point, besides the cache."""

    fixed: int
    per_token: int
    per_pair: int  # of tokens

    def nbytes(self, tokens: int, pairs: int) -> int:
        return self.fixed + self.per_token * tokens + self.per_pair * pairs


class Needs(NamedTuple):
    cache: Counter[str]  # by layer
    overhang: Counter[str]  # by layer: what has left a window, and is held until the next pass
    passing: int  # on whichever GPU is computing
    chunk: int  # the most tokens of a prompt in one pass, if that is less than the context

    @property
    def working(self) -> int:
        return self.overhang.total() + self.passing


class Workload(NamedTuple):
    cached: Sequence[Cached]
    moments: Sequence[Moment]
    mask: int = 0  # bytes for a pair of tokens, where attention gets a mask that the pass lacked
    groups: int = 1  # the query heads for each key head
    cpu_pair: int = 0  # bytes for a pair of tokens, where only a GPU has a fused attention

    def on_cpu(self) -> "Workload":
        moments = [each._replace(per_pair=each.per_pair + self.cpu_pair) for each in self.moments]
        return self._replace(moments=moments, cpu_pair=0)

    def needs(self, context: int, batch: int, in_one_pass: bool = False) -> Needs:
        """In one pass, a long prompt would undo all that a sliding window saves."""
        windows = [each.window for each in self.cached if each.window]
        tokens = context
        if windows and not in_one_pass:
            tokens = min(context, max(_SHORTEST_CHUNK, *windows))
        cache: Counter[str] = Counter()
        overhang: Counter[str] = Counter()
        reach = tokens  # the most tokens that one of a pass attends to
        for tensor in self.cached:
            kept = min(context, tensor.window - 1) if tensor.window else context
            cache[tensor.layer] += batch * (tensor.fixed + tensor.per_token * kept)
            overhang[tensor.layer] += batch * tensor.per_token * min(tokens, context - kept)
            reach = max(reach, min(context, kept + tokens))
        pairs = tokens * reach
        passing = batch * max(moment.nbytes(tokens, pairs) for moment in self.moments)
        if windows and context >= min(windows):
            # With a mask, attention gets a copy of a layer's keys and values for each query head.
            layer = max((cache + overhang).values())
            passing += batch * self.mask * pairs + layer * self.groups
        return Needs(cache, overhang, passing, tokens if tokens < context else 0)
