"""Finding a model's configuration and its own dtype, without its weights."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankmap.models._extra import need

_CONFIG = "config.json"
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def config_of(name: str, model_class: Any) -> Any:
    """The configuration of a folder or a Hugging Face id. Code that comes with it is never run."""
    transformers = need("transformers")
    path = os.path.join(name, _CONFIG) if os.path.isdir(name) else _download(name)
    try:
        settings = json.loads(Path(path).read_text("utf-8"))  # as transformers reads it
        kind = settings["model_type"]
        if not isinstance(kind, str):
            raise TypeError("model_type is not a string")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{name!r} has no usable {_CONFIG} ({type(error).__name__}: {error}).\nPass a folder "
            "that save_pretrained wrote, or a transformers model's id."
        ) from None
    own = getattr(model_class, "config_class", None)
    if getattr(own, "model_type", None) != kind and kind not in transformers.CONFIG_MAPPING:
        raise unknown_model(name, f"the model type {kind!r}", "auto_map" in settings)
    try:
        if own and own.model_type == kind:
            return own.from_pretrained(os.path.dirname(path))
        return transformers.AutoConfig.from_pretrained(
            os.path.dirname(path), trust_remote_code=False
        )
    except Exception as error:  # transformers checks the fields with errors of many types
        raise ValueError(f"{name!r} has a wrong {_CONFIG}: {error}\nCorrect that file.") from error


def unknown_model(name: str, what: str, has_code: bool) -> ValueError:
    if has_code:
        return ValueError(
            f"{name!r} needs remote code for {what}, and rankmap never runs that.\nIf you trust "
            "it, build the model yourself under torch.device('meta') and pass the module."
        )
    return ValueError(
        f"{name!r} has {what}, which this transformers doesn't know.\nUpgrade transformers, or "
        "pass model_class=."
    )


def _download(name: str) -> str:
    hub, errors = need("huggingface_hub"), need("huggingface_hub.errors")
    try:
        return str(hub.hf_hub_download(name, _CONFIG))
    except (errors.HFValidationError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise ValueError(f"{name!r} {_why_not(error, errors)}") from error


def _why_not(error: Exception, errors: Any) -> str:
    if isinstance(error, errors.HFValidationError):
        return "is neither a folder nor a Hugging Face id.\nCheck the path, or write owner/name."
    if isinstance(error, errors.GatedRepoError):
        return "is gated.\nAccept its terms on its Hugging Face page, then run: hf auth login"
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) not in (401, 403, 404):
        return (
            "isn't in the cache, and Hugging Face can't be reached (no network, or HF_HUB_OFFLINE "
            "is set).\nDownload it on a machine with a network, or pass a folder."
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return (
            f"has no {_CONFIG}, so it is not a transformers model.\nFor an adapter, pass its base."
        )
    return (
        "is not a folder, and Hugging Face has no such model that you may read.\nCheck the "
        "spelling; for a private model, run: hf auth login"
    )


def stored_dtype(name: str) -> str:
    """The dtype of most of the weights, from their headers. Else float32, which errs high."""
    counts: dict[str, int] = {}
    # Weights that are missing, unreachable or in another format only leave the dtype unknown.
    with suppress(Exception):
        hub = need("huggingface_hub")
        folder = name if os.path.isdir(name) else os.path.dirname(_cached_config(hub, name))
        if any(Path(folder).glob("*.safetensors")):
            counts = hub.get_local_safetensors_metadata(folder).parameter_count
        elif folder != name:
            counts = hub.get_safetensors_metadata(name).parameter_count
    return _FLOATS[max(_FLOATS, key=lambda kind: (counts.get(kind, 0), kind == "F32"))]


def _cached_config(hub: Any, name: str) -> str:
    return str(hub.hf_hub_download(name, _CONFIG, local_files_only=True))
