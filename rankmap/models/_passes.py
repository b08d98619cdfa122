"""A transformers model's cache and working memory, from passes of a copy that has no weights."""

import inspect
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import Any

import torch

from rankmap._core.errors import describe_error
from rankmap.models import _experts
from rankmap.models._fake.inference import LongLoopError, Pass
from rankmap.models._fake.runtime import outside_any_run
from rankmap.models._footprint import Footprint, Needs, extrapolate
from rankmap.models._layers import layer_of
from rankmap.models._size import Sized

_SHORTEST_CHUNK = 4096
# A pass is traced at its own length up to this one, beyond which torch's sizes could overflow.
_LONGEST = 1 << 20
# Recurrent layers loop over tokens, or over runs of them, and a long loop takes minutes to trace.
_MOST_TURNS = 64


class Workload:
    """One model's passes over a batch. `homes` gives the layer of each of its parts."""

    def __init__(
        self, sized: Sized, homes: Mapping[str, str], batch: int, own_limit: int | None
    ) -> None:
        self._sized, self._module, self._homes = sized, sized.module, homes
        self._batch, self._own_limit = batch, own_limit
        self._traceable = _LONGEST
        self._most_turns: int | None = _MOST_TURNS
        self._footprint = cache(self._trace)

    def needs(self, context: int, on_cpu: bool, in_one_pass: bool = False) -> Needs:
        """A batch of more than one is taken to be padded."""
        try:
            with outside_any_run(), torch.inference_mode(False):
                return self._needs(context, on_cpu, in_one_pass)
        except Exception as error:  # a pass may need values, or inputs other than tokens
            raise ValueError(
                f"{type(self._module).__name__} can't be run without its weights, so its cache is "
                f"unknown ({describe_error(error)[:200]}).\nLeave context out, and set overhead."
            ) from error

    def _needs(self, context: int, on_cpu: bool, in_one_pass: bool) -> Needs:
        """Lower the length that is traced until the model's code gets through it."""
        while True:
            tried = min(context, self._traceable)
            try:
                return self._traced_or_extended(context, on_cpu, in_one_pass)
            except LongLoopError:
                if tried > _MOST_TURNS:
                    self._traceable = 2 ** math.ceil(math.log2(tried) - 1)
                else:  # the loop is over something else, such as experts
                    self._traceable, self._most_turns = _LONGEST, None
            except (RuntimeError, ValueError, IndexError):
                if not self._own_limit or tried <= self._own_limit:
                    raise
                self._traceable = self._own_limit  # its table of positions ends there

    def _traced_or_extended(self, context: int, on_cpu: bool, in_one_pass: bool) -> Needs:
        is_padded, window, chunk = self._batch > 1, 0, 0
        if context > min(_SHORTEST_CHUNK, self._traceable):
            window = self._footprint(16, 0, is_padded, on_cpu).window  # any length shows it
        # Only `generate` reads in chunks, and it gives an encoder the whole input.
        can_chunk = self._module.can_generate() and not self._module.config.is_encoder_decoder
        if window and can_chunk and not in_one_pass and context > max(_SHORTEST_CHUNK, window):
            # In one pass, a long prompt would undo all that a sliding window saves.
            chunk = max(_SHORTEST_CHUNK, window)
        if context <= self._traceable:
            return self._footprint(context, chunk, is_padded, on_cpu).needs(chunk)

        lengths = [self._traceable // parts for parts in (4, 2, 1)]
        if lengths[0] < 2 * chunk:  # too short to show a chunk that has a full window behind it
            chunk = 0
        is_masked = is_padded or 0 < window <= context  # a full window brings a mask too
        known = {tokens: self._footprint(tokens, chunk, is_masked, on_cpu) for tokens in lengths}
        turn = max(1, self._traceable // _MOST_TURNS)  # a loop pads the tokens to whole turns
        return extrapolate(known, context + -context % turn).needs(chunk)

    @cached_property
    def _twin(self) -> Any:
        return self._sized.rebuilt()

    def _trace(self, context: int, chunk: int, is_padded: bool, on_cpu: bool) -> Footprint:
        """The pass that ends the context: over its last `chunk` tokens, or with 0 over all."""
        model, trace = self._twin, Pass(on_cpu, self._most_turns)
        read = partial(_read, model, self._batch, is_padded)
        copies: list[int] = []
        with torch.no_grad(), warnings.catch_warnings(), ExitStack() as hooks:
            warnings.simplefilter("ignore")
            earlier, past = Pass(on_cpu, self._most_turns), {}
            earlier.follow(model, hooks)
            trace.follow(model, hooks)
            if not on_cpu and model.can_generate():
                _experts.watch(model, self._batch, copies.append, hooks)
            if chunk:
                past = earlier.run(partial(read, context - chunk, context - chunk, {}))
            caches = trace.run(partial(read, context, chunk or context, past))

        cached, blocks, window = Counter[str](), Counter[str](), 0
        counted: set[tuple[Pass, int]] = set()
        for tensor, own_window in _entries(caches, set()):
            for maker in (earlier, trace):  # a recurrent state is updated in place
                storage = maker.storage_of(tensor)
                if storage is None or tensor.numel() <= 1:
                    continue
                place = storage.block
                layer = layer_of(maker.origins[place].module, self._homes)
                cached[layer] += tensor.nbytes
                if (maker, place) not in counted:
                    blocks[layer] += maker.trace.blocks[place].nbytes
                counted.add((maker, place))
                window = max(window, own_window)
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        if not cached and takes_cache and model.can_generate():
            raise ValueError("its pass returns no cache")
        places = {place for maker, place in counted if maker is trace}
        levels = list(trace.levels(without=places))
        peak = max([*copies, *(held for _, held in levels)])
        return Footprint(cached, blocks, peak, dict(levels), window)


def _read(
    model: Any, batch: int, is_padded: bool, context: int, tokens: int, past: dict[str, Any]
) -> dict[str, Any]:
    """Pass the last `tokens` of a context as `generate` would, and return the caches."""
    ids, mask, positions = (torch.zeros((batch, context), dtype=torch.long) for _ in range(3))
    offered = {"use_cache": True, "logits_to_keep": 1, "decoder_input_ids": ids[:, -tokens:]}
    if is_padded:
        offered["attention_mask"] = mask
    if is_padded and not model.config.is_encoder_decoder:
        offered["position_ids"] = positions[:, -tokens:]
    taken = inspect.signature(model.forward).parameters
    options = {name: value for name, value in offered.items() if name in taken}
    output = model(input_ids=ids[:, -tokens:], **options, **past)
    if model.can_generate():
        # A token is chosen from a copy of the logits, which is made while the last one is held.
        last = output.logits[:, -1]
        last.new_empty((2, *last.shape), dtype=torch.float32)
    return {name: each for name, each in output.items() if type(each).__name__.endswith("Cache")}


def _entries(holder: Any, seen: set[int]) -> Iterator[tuple[Any, int]]:
    """Each tensor in a cache, with its layer's sliding window or 0."""
    if id(holder) in seen:
        return
    seen.add(id(holder))
    fields: dict[Any, Any] = {}
    if isinstance(holder, list | tuple):
        fields = dict(enumerate(holder))
    elif type(holder).__name__.endswith(("Cache", "Layer")):
        fields = vars(holder)
    elif isinstance(holder, dict):
        fields = holder
    for name, value in fields.items():
        if not isinstance(value, torch.Tensor):
            yield from _entries(value, seen)
        elif id(value) not in seen:
            seen.add(id(value))
            window = fields.get("sliding_window") if name in ("keys", "values") else 0
            yield value, window or 0
