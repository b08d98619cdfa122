"""The parts of a model that a placement keeps whole."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rankmap.models._size import Sized
from rankmap.models._source import need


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


def homes_of(layers: Sequence[Layer]) -> dict[str, str]:
    """By the name of each of their parts, the layers' first names."""
    return {part: layer.names[0] for layer in layers for part in layer.names}


def layer_of(module: str, homes: Mapping[str, str]) -> str:
    """A module that is in no layer, as the model itself, goes with the first."""
    while module and module not in homes:
        module = module.rpartition(".")[0]
    return homes.get(module) or next(iter(homes.values()))
