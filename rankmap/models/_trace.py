"""Measuring a forward pass of a model that has no weights, on torch's meta device.

The pass is over a prime number of tokens that no weight's shape has as a factor. So a block whose
size is a multiple of it grows with the tokens, and one pass gives the sizes for any length.
"""

import inspect
import warnings
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rankmap.models._footprint import Cached, Moment, Workload

_PRIMES = 23, 29, 31, 37, 41, 43, 47, 53


class _Block(NamedTuple):
    nbytes: int
    layer: str  # where it was made


class _Allocations(TorchDispatchMode):
    """Notes each block that an operation makes, and when it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.blocks: list[_Block] = []
        self.events: list[tuple[int, int]] = []  # a block's place, and 1 or -1
        self.layer = ""
        self.places: dict[int, int] = {}  # of the live ones, by their storage's id

    def _freed(self, storage: int) -> None:
        self.events.append((self.places.pop(storage), -1))

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 0  # a model asks only to choose among rare cases
        result = function(*args, **kwargs or {})
        given = {id(tensor.untyped_storage()) for tensor in _tensors((args, kwargs))}
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            if id(storage) not in given and id(storage) not in self.places:
                self.places[id(storage)] = len(self.blocks)
                self.events.append((len(self.blocks), 1))
                self.blocks.append(_Block(storage.nbytes(), self.layer))
                weakref.finalize(storage, self._freed, id(storage))
        return result


class _FusedKernels(TorchFunctionMode):
    """On the meta device these fall back on code that takes far more memory than a GPU's does."""

    cpu_pair = 0  # as in Workload

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) >= 3:
            if args[0].shape[-1] != args[2].shape[-1]:
                # The CPU's kernel refuses that, so each head holds its scores in float32, their
                # softmax and a mask.
                self.cpu_pair = 9 * args[0].shape[-3]
            return args[0].new_empty((*args[0].shape[:-1], args[2].shape[-1]))
        if "grouped_mm" in getattr(func, "__name__", ""):
            return args[0].new_empty((args[0].shape[0], args[1].shape[-1]))
        return func(*args, **kwargs or {})


def _tensors(tree: Any) -> Iterator[Any]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def trace(model: Any, layers: Mapping[str, str]) -> Workload:
    """What one sequence's cache holds, and the moments at which its pass may hold the most.

    `layers` gives the layer that each of some modules belongs to.
    """
    sizes = {size for parameter in model.parameters() for size in parameter.shape}
    tokens = min(_PRIMES, key=lambda prime: sum(size % prime == 0 for size in sizes))
    ids = torch.zeros((1, tokens), dtype=torch.long, device="meta")
    offered = {"use_cache": True, "logits_to_keep": 1, "decoder_input_ids": ids}  # as generate has
    taken = inspect.signature(model.forward).parameters
    allocations, kernels = _Allocations(), _FusedKernels()

    def enter(layer: str, *_: object) -> None:
        allocations.layer = layer

    for name, module in model.named_modules():
        if name in layers:
            module.register_forward_pre_hook(partial(enter, layers[name]))
    with torch.no_grad(), warnings.catch_warnings(), torch.device("meta"), kernels, allocations:
        warnings.simplefilter("ignore")
        output = model.eval()(input_ids=ids, **{k: v for k, v in offered.items() if k in taken})
    events = list(allocations.events)
    caches = (value for value in output.values() if type(value).__name__.endswith("Cache"))
    cached, in_cache = [], set()
    for tensor, window in (entry for cache in caches for entry in _entries(cache, set())):
        place = allocations.places.get(id(tensor.untyped_storage()))
        if place is not None and tensor.numel() > 1:
            in_cache.add(place)
            length = tensor.shape[-2] if window else tokens
            grows = bool(window) or tensor.numel() % tokens == 0
            fixed, per_token = (0, tensor.nbytes // length) if grows else (tensor.nbytes, 0)
            cached.append(Cached(allocations.blocks[place].layer, fixed, per_token, window))
    if not cached and "use_cache" in taken and model.can_generate():
        raise ValueError("its pass returns no cache")
    passing = [
        (allocations.blocks[place].nbytes, sign) for place, sign in events if place not in in_cache
    ]
    return Workload(cached, _fullest(passing, tokens), cpu_pair=kernels.cpu_pair)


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


def _fullest(changes: list[tuple[int, int]], tokens: int) -> list[Moment]:
    """The moments that no other outweighs at every length."""
    held, moments = [0, 0, 0], set()
    for nbytes, sign in changes:
        power = max(power for power in (0, 1, 2) if nbytes % tokens**power == 0)
        held[power] += sign * nbytes // tokens**power
        moments.add(Moment(*held))
    kept: list[Moment] = []
    for moment in sorted(moments, reverse=True):
        if all(
            moment.per_token > each.per_token or moment.per_pair > each.per_pair for each in kept
        ):
            kept.append(moment)
    return kept
