"""The values of fake tensors that follow from constants, such as positions, masks and counters.

Few are ever read, so a storage keeps only the operation that made it, and that runs when asked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rankmap._core.records import MIB
from rankmap.models._fake.shapes import tensors_in

# Larger tensors count as unknown. Floats that large are activations, which no one should compute.
_MOST_FLOAT_BYTES, _MOST_BYTES = MIB, 64 * MIB
_LONGEST_CHAIN = 50  # of recipes that wait for one another. Each holds on to its inputs


def is_worth_knowing(tensor: Any) -> bool:
    most = _MOST_FLOAT_BYTES if tensor.is_floating_point() else _MOST_BYTES
    return bool(tensor.untyped_storage().nbytes() <= most)


class Recipe:
    """The contents of one storage at one moment. `make` gives a real storage."""

    def __init__(self, make: Callable[[], Any], depth: int = 0) -> None:
        self._make: Callable[[], Any] | None = make
        self._storage: Any = None
        self.depth = depth
        if depth > _LONGEST_CHAIN:
            self.storage()

    def storage(self) -> Any:
        if self._make:
            self._storage, self._make, self.depth = self._make(), None, 0
        return self._storage


class View(NamedTuple):
    """One tensor's part of a recipe."""

    recipe: Recipe | None
    dtype: Any
    layout: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Any, recipe: Recipe | None) -> "View":
        return cls(recipe, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def over(self, storage: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)

    def real(self) -> Any:
        assert self.recipe
        return self.over(self.recipe.storage())


def recipe_for(fake: Any, values: Callable[[], Any], depth: int = 0) -> Recipe:
    """For a tensor that has its storage to itself. `values` gives a real one of its shape."""
    view, nbytes = View.of(fake, None), fake.untyped_storage().nbytes()

    def make() -> Any:
        storage = torch.UntypedStorage(nbytes)
        view.over(storage).copy_(values())
        return storage

    return Recipe(make, depth)


class Call:
    """An operation whose tensors are all known, but for one that it overwrites."""

    def __init__(self, function: Any, args: Any, kwargs: Any, view_of: Callable[[Any], View]):
        if "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        self._function = function
        self._args, self._kwargs = tree_map_only(
            torch.Tensor, lambda tensor: _Input(view_of(tensor)), (list(args), kwargs)
        )
        inputs = (each for each in tree_leaves((self._args, self._kwargs)) if type(each) is _Input)
        self._depth = 1 + max((x.view.recipe.depth for x in inputs if x.view.recipe), default=0)

    def run(self, *first: Any) -> Any:
        """Run it for real, with `first` in place of its first arguments."""
        rest = self._args[len(first) :], self._kwargs
        args, kwargs = tree_map_only(_Input, lambda each: each.view.real(), rest)
        if self._function is torch.ops.aten.histc.default:  # only a GPU's takes integers
            args[0] = args[0].double()
        return self._function(*first, *args, **kwargs)

    def making(self, number: int, tensor: Any) -> Recipe:
        """For one of its results, which is laid out as the fake `tensor` is."""
        return recipe_for(tensor, lambda: list(tensors_in([self.run()]))[number], self._depth)

    def changing(self, view: View, nbytes: int, in_a_list: bool) -> Recipe:
        """For the storage of its first argument, once it has run."""

        def make() -> Any:
            storage = torch.UntypedStorage(nbytes)
            if view.recipe:
                storage.copy_(view.recipe.storage())
            self.run([view.over(storage)] if in_a_list else view.over(storage))
            return storage

        return Recipe(make, self._depth)


class _Input:
    """A view that torch's pytrees don't take apart."""

    def __init__(self, view: View) -> None:
        self.view = view
