"""What a checkpoint's safetensors headers say. No weights are read or downloaded."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rankmap.models._source import need

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_Key = tuple[str, ...]


class Stored(NamedTuple):
    dtype: str
    elements: int
    nbytes: int


def read(name: str) -> dict[str, Stored]:
    """A folder's or an id's tensors by name. None of them if it has no headers to be had."""
    hub = need("huggingface_hub")
    if os.path.isdir(name):
        try:
            return _tensors(map(hub.parse_local_safetensors_file_metadata, _files_in(Path(name))))
        except Exception as error:  # the library has errors of many types for a damaged header
            raise ValueError(
                f"{name!r} has safetensors files that can't be read: {str(error)[:300]}\n"
                "Download or save them again."
            ) from error
    with suppress(Exception):  # the cache may hold only some of the files
        cached = Path(hub.hf_hub_download(name, "config.json", local_files_only=True)).parent
        if found := _tensors(map(hub.parse_local_safetensors_file_metadata, _files_in(cached))):
            return found
    with suppress(Exception):  # the weights may be unreachable, or in another format
        return _tensors(hub.get_safetensors_metadata(name).files_metadata.values())
    return {}


def _files_in(folder: Path) -> list[Path]:
    """Those that transformers would load. A folder may hold a second copy under other names."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    found = sorted(path for path in folder.glob("*.safetensors") if path.is_file())
    if whole in found:
        return [whole]
    if found and index.is_file():
        names = set(json.loads(index.read_text("utf-8"))["weight_map"].values())
        if missing := sorted(name for name in names if not (folder / name).is_file()):
            raise FileNotFoundError(f"{missing[0]!r}, which its index names, is missing.")
        return [folder / name for name in sorted(names)]
    found = [path for path in found if "-of-" in path.name] or found
    shards = re.search(r"-of-([0-9]+)\.safetensors$", found[0].name) if found else None
    if shards and len(found) < int(shards[1]):
        raise FileNotFoundError(f"it has only {len(found)} of its {int(shards[1])} shards.")
    return [path for path in found if not path.name.startswith("adapter_")]


def _tensors(files: Any) -> dict[str, Stored]:
    tensors = {}
    for name, tensor in (entry for file in files for entry in file.tensors.items()):
        start, end = tensor.data_offsets
        if not 0 <= start <= end < 1 << 50:
            raise ValueError(f"{name!r} has the offsets {start} and {end}.")
        tensors[name] = Stored(tensor.dtype, math.prod(tensor.shape), int(end - start))
    return tensors


def usual_dtype(name: str) -> str:
    """The dtype of most of the weights. Else float32, which errs high."""
    counts: Counter[str] = Counter()
    with suppress(ValueError):  # that only leaves the dtype unknown
        for tensor in read(name).values():
            counts[tensor.dtype] += tensor.elements
    return _FLOATS[max(_FLOATS, key=lambda kind: (counts[kind], kind == "F32"))]


def are_of(module: Any, tensors: dict[str, Stored]) -> bool:
    """False for a stray file, such as a value head's. No method takes under a bit for a weight."""
    weights = sum(parameter.numel() for parameter in module.parameters())
    return bool(8 * sum(tensor.nbytes for tensor in tensors.values()) >= weights)


def sizes(module: Any, tensors: dict[str, Stored], plain: dict[int, int]) -> dict[int, int]:
    """The bytes that load into each parameter, by id. `plain` has them before any quantising.

    A quantised weight is stored as several tensors, under names that vary with the method, and
    transformers renames and fuses some. So those go to the nearest part of the model that has
    weights which the checkpoint doesn't hold as they are.
    """
    noise = {"model", "language_model", "vision_model", module.base_model_prefix}

    def key_of(name: str) -> _Key:
        return tuple(part for part in name.split(".") if part not in noise)

    named = {key_of(name): p for name, p in module.named_parameters(remove_duplicate=False)}
    under: dict[_Key, dict[int, int]] = defaultdict(dict)  # the elements of each parameter
    for key, parameter in named.items():
        for prefix in _prefixes(key):
            under[prefix][id(parameter)] = parameter.numel()
    list_class = need("torch").nn.ModuleList
    lists = {
        key_of(name) for name, inner in module.named_modules() if isinstance(inner, list_class)
    }
    buffers = {key_of(name) for name, _ in module.named_buffers()}

    found: dict[int, int] = {}
    pools: Counter[_Key] = Counter()
    for name, tensor in tensors.items():
        key = key_of(name)
        own = named.get(key)
        if own is not None and tensor.dtype in _FLOATS and tensor.elements == own.numel():
            found[id(own)] = plain[id(own)]  # it is converted to the model's dtype
        elif key not in buffers and key[-1:] != ("inv_freq",):
            prefix = next(each for each in _prefixes(key) if each in under)
            if prefix not in lists:  # or it is a layer that the model lacks, such as a draft's
                pools[prefix] += tensor.nbytes
    for prefix in sorted(pools, key=len, reverse=True):
        waiting = {each: size for each, size in under[prefix].items() if each not in found}
        whole = sum(waiting.values())
        # What has no place in the model at all, such as another task's head, is not loaded.
        nbytes = pools[prefix] if prefix else min(pools[prefix], 8 * whole)
        shares = {each: nbytes * size // max(1, whole) for each, size in waiting.items()}
        found.update(shares)
        takers = waiting or under[prefix]
        found[max(takers, key=takers.__getitem__)] += nbytes - sum(shares.values())
    return {**plain, **found}


def _prefixes(key: _Key) -> Iterator[_Key]:
    """The longest first, down to the empty one."""
    return (key[:length] for length in range(len(key), -1, -1))
