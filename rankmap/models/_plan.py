"""Checking a tensor-parallel plan against a module, before anything is changed."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from rankmap.models._source import need


class Split(NamedTuple):
    """How one module's work is divided."""

    dim: int | None = None  # of its weight; None if every rank holds all of it
    takes_part: bool = False  # its input is only this rank's part of the features
    gives_part: bool = False  # and so is its output
    sums_gradients: bool = False


# By transformers' names. A linear weight is (out, in), and an embedding's is (rows, features).
_LINEAR = {
    "colwise": Split(0, gives_part=True),
    "colwise_gather_output": Split(0),
    "rowwise": Split(1, takes_part=True),
    "rowwise_split_input": Split(1),
}
_EMBEDDING = {
    "colwise": Split(1, gives_part=True),
    "embedding_colwise": Split(1),
    "rowwise": Split(0),
    "embedding_rowwise": Split(0),
}
_ANY = {"replicate": Split(), "replicated_with_grad_allreduce": Split(sums_gradients=True)}
STYLES = sorted({*_LINEAR, *_EMBEDDING, *_ANY})
ELSEWHERE = (
    "For other styles, LoRA, save_pretrained and Trainer, use transformers' own tensor "
    "parallelism: from_pretrained(..., distributed_config=DistributedConfig(tp_size=N))."
)


def resolve(module: Any, plan: Any, ranks: int) -> dict[str, Split]:
    """The split of each module that has one, by name. A plan that can't work is a ValueError."""
    torch = need("torch")
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module is {module!r}; it must be a torch.nn.Module.")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            state = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__}"
            raise ValueError(
                f"{name} is {state}, and only plain tensors with values can be sharded.\nLoad the "
                f"model unsharded and unquantised. {ELSEWHERE}"
            )
    modules = dict(module.named_modules())
    styles = _match(module, plan)
    splits = {name: _split(name, modules[name], style) for name, style in styles.items()}
    _follow_ties(modules, splits)
    _check_layers(modules, splits)
    _check_heads(modules, splits, ranks)
    return splits


def lineage(name: str) -> list[str]:
    """The name of a module and of each one around it, from the inside out. The model's is ""."""
    names = [name]
    while names[-1]:
        names.append(names[-1].rpartition(".")[0])
    return names


def _match(module: Any, plan: Any) -> dict[str, str]:
    """Each module's style, by name. Only in a model's own plan may a pattern match nothing."""
    is_own = isinstance(plan, str) and plan == "auto"
    if is_own:
        plan = getattr(module, "tp_plan", None) or {}  # the class's _tp_plan can be None
    if not isinstance(plan, Mapping) or not all(isinstance(key, str) for key in plan):
        error = ValueError if isinstance(plan, str) else TypeError
        raise error(
            f"plan is {plan!r}; it must be 'auto' or a dict from module patterns to styles."
        )
    names = [name for name, _ in module.named_modules()]
    styles: dict[str, Any] = {}
    # Where two patterns match, the one with fewer wildcards has the last word.
    for pattern in sorted(plan, key=lambda pattern: -pattern.count("*")):
        matches = [name for name in names if _matches(name, pattern)]
        if plan[pattern] not in STYLES and (matches or not is_own):
            raise ValueError(
                f"The plan gives {pattern!r} the style {plan[pattern]!r}, which is unknown.\nPass "
                f"a plan whose styles are among: {', '.join(STYLES)}. {ELSEWHERE}"
            )
        if not matches and not is_own:
            leaves = [name for name, inner in module.named_modules() if hasattr(inner, "weight")]
            raise ValueError(
                f"The plan's pattern {pattern!r} matches no module.\nA * stands for one part of a "
                f"name; this model's are like {', '.join(map(repr, leaves[:3]))}."
            )
        styles.update(dict.fromkeys(matches, plan[pattern]))
    if not styles:
        whose = f"{type(module).__name__}'s own plan" if is_own else "The plan"
        raise ValueError(
            f"{whose} is empty, so nothing would be sharded.\nPass a dict such as "
            f"{{'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}}. {ELSEWHERE}"
        )
    return styles


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _styles_of(module: Any) -> dict[str, Split]:
    nn = need("torch").nn
    if "weight" in module._parameters and isinstance(module, nn.Linear | nn.Embedding):
        return _LINEAR if isinstance(module, nn.Linear) else _EMBEDDING
    return {}


def _split(name: str, module: Any, style: str) -> Split:
    styles = {**_styles_of(module), **_ANY}
    if style not in styles:
        raise ValueError(
            f"The plan gives {name!r} the style {style!r}, which a {type(module).__name__} can't "
            f"take.\nName the Linear and Embedding modules themselves, or use: {', '.join(styles)}."
            f" {ELSEWHERE}"
        )
    return styles[style]


def _follow_ties(modules: Mapping[str, Any], splits: dict[str, Split]) -> None:
    """A module that shares a sharded weight is split likewise, with whole inputs and outputs."""
    cut = {id(modules[name].weight): name for name in splits if splits[name].dim is not None}
    for name, module in modules.items():
        for key, parameter in module.named_parameters(recurse=False):
            if (other := cut.get(id(parameter), name)) == name:
                continue
            dim = splits[other].dim
            split = splits.setdefault(name, Split(dim))
            if split.dim != dim or key != "weight" or not _styles_of(module):
                raise ValueError(
                    f"{name}.{key} is tied to {other}.weight, and can't be split in the same way."
                    "\nGive both styles that cut the same dimension, or leave both out of the plan."
                )


def _check_layers(modules: Mapping[str, Any], splits: Mapping[str, Split]) -> None:
    """A cut layer's `forward` runs on DTensors, which mix with no plain tensor but a scalar."""
    nn = need("torch").nn
    cut = [name for name, split in splits.items() if split.dim is not None]
    if not cut:
        raise ValueError(
            "The plan only replicates, so nothing would be sharded.\nGive some Linear or Embedding "
            "a style such as 'colwise'."
        )
    for name in cut:
        layer = modules[name]
        others = [key for key, _ in layer.named_parameters() if key not in ("weight", "bias")]
        if type(layer).forward not in (nn.Linear.forward, nn.Embedding.forward):
            others += [key for key, buffer in layer.named_buffers() if buffer.numel() > 1]
        if others:
            raise ValueError(
                f"{name} is a {type(layer).__name__} that has {others[0]} besides its weight and "
                f"bias, and no style cuts that.\nPass a plan that leaves it out. {ELSEWHERE}"
            )


def _check_heads(modules: Mapping[str, Any], splits: Mapping[str, Split], ranks: int) -> None:
    heads = {}
    for name, split in splits.items():
        parent = modules[name.rpartition(".")[0]]
        if split.gives_part and (number := _heads(modules[name], parent)):
            heads[name] = number
    if uneven := [name for name in heads if heads[name] % ranks]:
        name, common = min(uneven, key=heads.__getitem__), math.gcd(*heads.values())
        sizes = ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
        raise ValueError(
            f"{name} has {heads[name]} heads, which {ranks} ranks don't divide.\n"
            f"The numbers of ranks that work are {sizes}."
        )


def _heads(projection: Any, parent: Any) -> int:
    """The attention heads in a projection's output, or 0 if it has nothing to do with them."""

    def first(*names: str) -> int:
        values = (getattr(parent, name, None) for name in names)
        return next((value for value in values if isinstance(value, int)), 0)

    features = getattr(projection, "out_features", 0)
    width = first("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
    if width and features % width == 0:
        return features // width
    return first("num_heads", "num_attention_heads", "n_heads", "n_head")
