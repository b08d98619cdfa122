"""The bytes of a model's parameters, from a copy that has no weights."""

import copy
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rankmap._core.errors import whole_number
from rankmap.models import _headers, _quantised, _source
from rankmap.models._source import need

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Sized(NamedTuple):
    """A model and the bytes of each of its parameters, by id."""

    module: Any
    nbytes: dict[int, int]
    dtype: Any  # None for a module that stays as it is
    bits: int | None  # what a load must be asked to quantise to
    is_estimate: bool
    is_quantised: bool
    remark: str = ""  # on where the figure of a quantised checkpoint came from
    kernels: Mapping[str, str] = {}  # those that its config asks for, and that take more memory

    @property
    def total(self) -> int:
        return sum(self.nbytes.values())

    def rebuilt(self) -> Any:
        """A transformers model with no weights, set up as `from_pretrained` would, in eval mode.

        It has no kernels from the Hub, and isn't quantised.
        """
        config = copy.deepcopy(self.module.config)
        with suppress(AttributeError):
            del config.quantization_config
        options = {"attn_implementation": None, "experts_implementation": None, **self.kernels}
        with need("torch").device("meta"):
            dtype = self.dtype or self.module.dtype
            return self.module._from_config(config, dtype=dtype, **options).eval()


def size_of(
    model: Any, *, dtype: Any = None, bits: int | None = None, model_class: Any = None
) -> int:
    """Return the bytes of a model's parameters, with tied ones counted once.

    Args:
        model: A module, a folder or a Hugging Face id. No weights are downloaded.
        dtype: The parameters' type. The default is the model's own.
        bits: 4 or 8, to quantise as bitsandbytes would.
        model_class: A transformers class. The default is the one that the config names.

    Returns:
        The bytes. With `bits` it is an estimate. So it is for a quantised checkpoint that has no
        safetensors headers, and a RuntimeWarning says so.

    Raises:
        ValueError: The model can't be found, read or built.
        ImportError: The `models` extra isn't installed.

    Example:
        >>> rankmap.models.size_of(torch.nn.Linear(10, 10), dtype="bfloat16")
        220
    """
    sized = measure(model, dtype, bits, model_class)
    if sized.is_estimate and sized.remark:
        warnings.warn(f"This size is {sized.remark}.", RuntimeWarning, stacklevel=2)
    return sized.total


def measure(
    model: Any, dtype: Any, bits: int | None, model_class: Any, to_train: bool = False
) -> Sized:
    """`size_of`, parameter by parameter. A folder, an id or a config is built without weights.

    A model `to_train` in 4 bits has its scales quantised too, as in QLoRA.
    """
    dtype = dtype_of(dtype)
    if bits is not None and (bits := whole_number("bits", bits, 1)) not in (4, 8):
        raise ValueError(f"bits is {bits}; it must be 4, 8 or None. For 16, pass dtype=.")
    scheme = _quantised.bitsandbytes(bits, to_train) if bits else None
    tensors: dict[str, _headers.Stored] = {}
    remark = ""
    if isinstance(model, need("torch").nn.Module):
        module, kernels = model, _costly_kernels(getattr(model, "config", None))
    else:
        name, config = _config_of(model, model_class)
        kernels = _costly_kernels(config)
        text = config.get_text_config()
        settings = getattr(config, "quantization_config", None)
        settings = settings or getattr(text, "quantization_config", None)
        if settings:
            scheme, tensors, remark = _of_checkpoint(name, settings, bits)
        if not dtype and (own := config.dtype or text.dtype):
            dtype = dtype_of(own)
        elif not dtype:
            dtype = dtype_of(_headers.usual_dtype(name) if name else "float32")
        module = _build(name or type(config).__name__, config, model_class, dtype)
        if tensors and not _headers.are_of(module, tensors):
            scheme, tensors, remark = _of_checkpoint(name, settings, bits, has_headers=False)
        bits = None if settings else bits

    nbytes = _plain_sizes(module, dtype, is_converted=module is not model)
    if tensors:
        nbytes = _headers.sizes(module, tensors, nbytes)
    elif scheme:
        unconverted = getattr(module, "_keep_in_fp32_modules", None) or ()
        nbytes.update(_quantised.sizes(module, scheme, unconverted))
    is_estimate, is_quantised = scheme is not None, bool(scheme or tensors)
    return Sized(module, nbytes, dtype, bits, is_estimate, is_quantised, remark, kernels)


def _costly_kernels(config: Any) -> dict[str, str]:
    """As options for building the model."""
    if not hasattr(config, "get_text_config"):  # not one of transformers' models
        return {}
    text = config.get_text_config()
    costly = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
    return {option: name for option, name in costly.items() if getattr(text, f"_{option}") == name}


def dtype_of(dtype: Any) -> Any:
    torch, found = need("torch"), dtype
    if isinstance(dtype, str):
        name = dtype.strip().lower().removeprefix("torch.")
        if name == "auto":
            return None
        found = vars(torch).get(_DTYPES.get(name, name))
    floats = torch.float64, torch.float32, torch.float16, torch.bfloat16
    if dtype is not None and found not in floats:
        raise ValueError(
            f"dtype is {dtype!r}; it must be float64, float32, float16 or bfloat16. For smaller "
            "weights, pass bits=."
        )
    return found


def _config_of(model: Any, model_class: Any) -> tuple[str, Any]:
    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(os.fsdecode(model))
        return name, _source.config_of(name, model_class)
    if isinstance(model, need("transformers").PreTrainedConfig):
        _source.check_sizes(type(model).__name__, model.to_dict())
        return "", copy.deepcopy(model)
    raise TypeError(f"model is {model!r}; it must be a module, a folder or a Hugging Face id.")


def _of_checkpoint(
    name: str, settings: Any, bits: int | None, has_headers: bool = True
) -> tuple[_quantised.Scheme | None, dict[str, _headers.Stored], str]:
    """Its scheme or else its tensors, and a remark. It has neither if it will be unpacked."""
    try:
        settings = settings if isinstance(settings, dict) else settings.to_dict()
        scheme, why = _quantised.of_checkpoint(settings), _quantised.why_dequantised(settings)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"{name!r} has a wrong quantization_config: {error}.\nCorrect it."
        ) from None
    if scheme and bits not in (None, scheme.bits):
        raise ValueError(
            f"bits is {bits}, but {name!r} is already quantised to {scheme.bits}.\nLeave bits out."
        )
    if why:
        return None, {}, f"as transformers dequantises it here, because {why}"
    if name and has_headers and (tensors := _headers.read(name)):
        return None, tensors, "quantised, from its safetensors headers"
    if not scheme and not bits:
        raise ValueError(
            f"{name!r} is quantised by {settings.get('quant_method')!r}, to a width that its "
            "config doesn't give, and it has no safetensors headers.\nPass bits= for an estimate."
        )
    scheme = scheme or _quantised.bitsandbytes(bits or 8)._replace(experts=True)
    return scheme, {}, "an estimate from the config, since there are no safetensors headers to read"


def _build(name: str, config: Any, model_class: Any, dtype: Any) -> Any:
    """The model on the meta device, where it has shapes but no weights."""
    transformers = need("transformers")
    if model_class is None:
        if not config.architectures:
            raise ValueError(
                f"{name!r} doesn't name its architecture, and the head changes the size.\nPass "
                "model_class=, such as transformers.AutoModelForCausalLM."
            )
        wanted = str(config.architectures[0])
        model_class = getattr(transformers, wanted, None)
        if not hasattr(model_class, "_from_config"):
            raise _source.unknown_model(name, f"the class {wanted!r}", hasattr(config, "auto_map"))
    # A config may name a kernel on the Hub for these, which would be remote code.
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    if hasattr(model_class, "_from_config"):
        build = model_class._from_config
    elif hasattr(model_class, "from_config"):
        build, options["trust_remote_code"] = model_class.from_config, False
    else:
        raise TypeError(f"model_class is {model_class!r}; it must be a transformers model class.")
    try:
        # accelerate's init_empty_weights would untie the weights.
        with need("torch").device("meta"):
            return build(config, **options)
    except Exception as error:  # a wrong field can fail anywhere in the model's own code
        raise ValueError(
            f"{model_class.__name__} can't be built from {name!r}: {str(error)[:300]}\nCheck its "
            "config, or pass another model_class."
        ) from error


def _plain_sizes(module: Any, dtype: Any, is_converted: bool) -> dict[int, int]:
    """Each parameter's bytes in `dtype`, by id. A module that `is_converted` was built in it."""
    torch = need("torch")
    kept: list[str] = []  # the modules that from_pretrained doesn't narrow to `dtype`
    if dtype == torch.float16:
        kept += getattr(module, "_keep_in_fp32_modules", None) or ()
    if dtype in (torch.float16, torch.bfloat16):
        kept += getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    wide = re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in kept) or "(?!)")
    nbytes = {}
    for name, parameter in module.named_parameters():
        width = parameter.element_size()
        if dtype and parameter.is_floating_point():
            if wide.search(name):
                width = 4
            elif not is_converted:
                width = dtype.itemsize
        nbytes[id(parameter)] = parameter.numel() * width + _scales(parameter)
    return nbytes


def _scales(parameter: Any) -> int:
    """What bitsandbytes keeps beside a weight that it has already quantised."""
    state = getattr(parameter, "quant_state", None)
    scales = getattr(state, "absmax", getattr(parameter, "SCB", None))
    return 0 if scales is None else int(scales.nbytes)
