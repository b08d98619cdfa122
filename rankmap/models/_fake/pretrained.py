"""transformers' `from_pretrained` in a dry run, which builds the model from its config alone."""

import copy
import os
from typing import Any

import torch

from rankmap.models import _size, _source
from rankmap.models._fake import quantised
from rankmap.models._size import Sized


def sized_for(kind: Any, name: Any, options: dict[str, Any]) -> Sized:
    """`options` are those of `from_pretrained`, of which some are settings, as `num_labels` is."""
    config = options.get("config")
    if config is None or isinstance(config, str | os.PathLike):
        config = _source.config_of(os.fspath(config or name), kind)
        settings = options.keys() - {"dtype", "torch_dtype"}
        config.update({key: options[key] for key in settings if hasattr(config, key)})
    config = copy.deepcopy(config)
    if (scheme := options.get("quantization_config")) is not None:
        config.quantization_config = scheme if isinstance(scheme, dict) else scheme.to_dict()
    for kernel in ("attn_implementation", "experts_implementation"):
        if options.get(kernel):
            setattr(config, f"_{kernel}", options[kernel])
    return _size.measure(config, options.get("dtype") or options.get("torch_dtype"), None, kind)


def devices_in(device_map: Any, gpu: Any) -> list[Any]:
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return [gpu]
    if isinstance(device_map, dict):
        return list(dict.fromkeys(device_map.values()))
    return [torch.get_default_device() if device_map is None else device_map]


def build(sized: Sized, device: Any) -> Any:
    """The model as `from_pretrained` leaves it."""
    model = sized.rebuilt()
    quantised.convert(model, sized)
    return model.to(device)
