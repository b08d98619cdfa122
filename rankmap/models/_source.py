"""Finding a model's configuration without its weights, and refusing one that can't be meant."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankmap._core import files
from rankmap._core.errors import import_extra

_CONFIG = "config.json"
_GGUF = "is in the GGUF format, which rankmap doesn't read.\nPass the model that it was made from."
_NOT_A_FOLDER = "is not a folder.\nPass the folder that holds config.json and the weights."
_DIFFUSERS = (
    "is a diffusers pipeline, or a part of one.\nBuild each part under torch.device('meta'), and "
    "pass those modules."
)
_ADAPTER = (
    "is a PEFT adapter, not a whole model.\nPass the base that its adapter_config.json names."
)

_MAX_DEPTH = 32
# The end of a key, and the least and the most that it may be. The first row that matches counts.
_RANGES = [
    (re.compile(f"(^|_)({ending})$"), least, most)
    for ending, least, most in (
        ("bits", 1, 64),
        ("group_size|window|window_size|position_embeddings|chunk_size", -1, 1 << 32),
        ("hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth", 0, 4096),
        ("experts|heads|n_head", 0, 1 << 16),
        ("vocab_size|n_positions", 0, 1 << 26),
        ("(hidden|intermediate|ffn|head|embedding)_size|(head|embed|ffn|hidden)_dim", 0, 1 << 22),
        ("d_model|d_ff|d_kv|n_embd|n_inner|lora_rank", 0, 1 << 22),
    )
]
# Some of transformers' own configs have -1 in these, for a part that is left out or worked out.
_MAY_BE_UNSET = re.compile("vocab_size|experts|embedding_size")
_NEVER_ZERO = ("hidden_size", "num_attention_heads", "n_embd", "d_model")
_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?|[][{}]')


def need(name: str) -> Any:
    return import_extra(name, "models", "rankmap.models")


def config_of(name: str, model_class: Any) -> Any:
    """The configuration of a folder or a Hugging Face id. Code that comes with it is never run."""
    transformers = need("transformers")
    path = _local(name) if os.path.lexists(name) else _download(name)
    settings = _settings(name, path)
    kind = settings["model_type"]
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


def _local(name: str) -> str:
    path = os.path.join(name, _CONFIG)
    if os.path.isdir(name):
        if not os.path.lexists(path) and (other := _other_format(files.names(name))):
            raise ValueError(f"{name!r} {other}")
        return path
    start = b""
    if os.path.isfile(name):  # a pipe would never answer
        with suppress(OSError), open(name, "rb") as file:
            start = file.read(4)
    other = _GGUF if start == b"GGUF" else _other_format([os.path.basename(name)])
    raise ValueError(f"{name!r} {other or _NOT_A_FOLDER}")


def _other_format(names: Sequence[str]) -> str:
    for name in sorted(names):
        if name.startswith("adapter_"):
            return _ADAPTER
        if name == "model_index.json":
            return _DIFFUSERS
    return _GGUF if any(name.lower().endswith(".gguf") for name in names) else ""


def _settings(name: str, path: str) -> dict[str, Any]:
    """The contents of config.json, checked before transformers reads them."""

    def unusable(error: Exception) -> ValueError:
        return ValueError(
            f"{name!r} has no usable {_CONFIG} ({type(error).__name__}: {error}).\nPass a folder "
            "that save_pretrained wrote, or a transformers model's id."
        )

    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError("it is not a plain file")
        text = Path(path).read_text("utf-8")  # as transformers reads it
    except (OSError, ValueError) as error:
        raise unusable(error) from None
    _check_depth(name, text)
    try:
        settings: dict[str, Any] = json.loads(text)
        is_diffusers = "_diffusers_version" in settings and "model_type" not in settings
        if not is_diffusers and not isinstance(settings["model_type"], str):
            raise TypeError("model_type is not a string")
    except (ValueError, KeyError, TypeError) as error:
        raise unusable(error) from None
    if is_diffusers:
        raise ValueError(f"{name!r} {_DIFFUSERS}")
    check_sizes(name, settings)
    return settings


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
        other = ""
        if isinstance(error, errors.RemoteEntryNotFoundError):
            with suppress(Exception):  # the listing only makes the error more exact
                other = _other_format(hub.list_repo_files(name))
        raise ValueError(f"{name!r} {other or _why_not(error, errors)}") from error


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


def _check_depth(name: str, text: str) -> None:
    """On the text, since json itself gives up with no word of where."""
    depth, key = 0, ""
    for token in _TOKEN.finditer(text):
        if token[2] and depth == 1:
            key = token[1]
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token[0], 0)
        if depth > _MAX_DEPTH:
            raise _wrong(name, f"{key[:80]!r} is nested deeper than {_MAX_DEPTH} levels")


def check_sizes(name: str, settings: Mapping[Any, Any], path: str = "") -> None:
    """Refuse a number that no model could have. `path` leads to these settings in the config."""
    for key, value in settings.items():
        where = f"{path}{key}"
        if where.count(".") > _MAX_DEPTH:
            raise _wrong(name, f"{where.split('.')[0]!r} is nested deeper than {_MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            if key not in ("label2id", "id2label"):  # whose keys are anybody's words
                check_sizes(name, value, f"{where}.")
        elif limits := next((row for row in _RANGES if row[0].search(str(key))), None):
            _, least, most = limits
            if not path and key in _NEVER_ZERO:
                least = 1
            numbers = value if isinstance(value, list) else [value]
            for each in numbers:
                is_unset = each == -1 and path and _MAY_BE_UNSET.search(key)
                if type(each) in (int, float) and not least <= each <= most and not is_unset:
                    limit = f"it must be from {max(least, 0)} to {most:,}"
                    raise _wrong(name, f"{where[:200]} is {each!r:.40}; {limit}")


def _wrong(name: str, fault: str) -> ValueError:
    return ValueError(f"{name!r} has a wrong config.json: {fault}.\nCorrect that file.")
