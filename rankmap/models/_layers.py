"""Cutting a model into the parts that must each stay on one GPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rankmap.models._extra import need
from rankmap.models._size import Sized


class Layer(NamedTuple):
    names: list[str]  # keys of a device map; the first is the one to show
    nbytes: int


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
        if not parameters:
            (groups[-1][0] if groups else weightless).append(name)
        elif parameters.isdisjoint(seen):
            groups.append(([name], parameters))
        else:
            (names, held), *others = (group for group in groups if group[1] & parameters)
            groups = [group for group in groups if group not in others]
            for more_names, more in (*others, ([name], parameters)):
                names += more_names
                held |= more
        seen |= parameters
    if not groups:
        return [Layer([""], 0)]
    groups[0][0].extend(weightless)
    return [Layer(names, sum(sized.nbytes[key] for key in held)) for names, held in groups]


def _parts(module: Any, name: str, whole: set[str], listed: bool) -> Iterator[tuple[str, set[int]]]:
    """Each part's name and its parameters' ids."""
    nn = need("torch").nn
    # Where the model names no classes to keep whole, the members of a list are its layers.
    unmarked = listed and not any(type(inner).__name__ in whole for inner in module.modules())
    if type(module).__name__ in whole or unmarked or not module._modules:
        yield name, set(map(id, module.parameters()))
        return
    prefix = name and f"{name}."
    for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield prefix + key, {id(parameter)}
    for key, _ in module.named_buffers(recurse=False, remove_duplicate=False):
        yield prefix + key, set()
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    # named_children would skip a module that is registered under a second name.
    for key, child in module._modules.items():
        if child is not None:
            yield from _parts(child, prefix + key, whole, is_list)
