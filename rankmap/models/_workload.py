"""Working out a model's cache and working memory."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rankmap._core.arguments import whole_number
from rankmap._core.errors import describe_error
from rankmap.models._demand import Layer
from rankmap.models._extra import need
from rankmap.models._footprint import Workload
from rankmap.models._size import Sized

MOST_TOKENS = 1 << 40


def check_workload(context: Any, batch: Any) -> tuple[int | None, int]:
    batch = whole_number("batch", batch, 1)
    if context is None:
        if batch != 1:
            raise ValueError(f"batch is {batch}, which counts only with a context.\nGive both.")
        return None, batch
    context = whole_number("context", context, 1)
    if context * batch > MOST_TOKENS:
        raise ValueError(f"context is {context} and batch is {batch}: too many tokens to be meant.")
    return context, batch


def own_limit(sized: Sized) -> int | None:
    """The longest context that the model was made for, if its config says."""
    limit = getattr(sized.module.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def workload_of(sized: Sized, layers: Sequence[Layer]) -> Workload:
    module, name = sized.module, type(sized.module).__name__
    is_ours = isinstance(module, need("transformers").PreTrainedModel)
    if not is_ours or "input_ids" not in inspect.signature(module.forward).parameters:
        raise ValueError(
            f"context needs a transformers model that takes tokens, and this is a {name}.\n"
            "Leave context out, and set overhead."
        )
    from rankmap.models import _trace

    dtype = sized.dtype or module.dtype
    homes = {part: layer.names[0] for layer in layers for part in layer.names}
    try:
        twin = _twin(module, dtype)
        cached, moments, *_, cpu_pair = _trace.trace(twin, homes)
    except Exception as error:  # a pass may need values, or inputs other than tokens
        raise ValueError(
            f"{name} can't be run without its weights, so its cache is unknown "
            f"({describe_error(error)[:200]}).\nLeave context out, and set overhead."
        ) from error
    config, mask = twin.config.get_text_config(), 0
    if config._attn_implementation == "sdpa":
        # The only such blocks are masks, which it needs only once a window is full.
        moments, mask = [each._replace(pair=0) for each in moments], 2 + dtype.itemsize
    heads = getattr(config, "num_attention_heads", 1)
    shared = getattr(config, "num_key_value_heads", None)
    groups = heads // shared if isinstance(heads, int) and isinstance(shared, int) and shared else 1
    cached = [each._replace(layer=each.layer or layers[0].names[0]) for each in cached]
    return Workload(cached, moments, mask, groups, cpu_pair)


def _twin(module: Any, dtype: Any) -> Any:
    """The model with no weights, set up as `from_pretrained` would, but with no Hub kernels."""
    config = copy.deepcopy(module.config)
    with suppress(AttributeError):
        del config.quantization_config
    attention = "sdpa" if module._supports_sdpa else "eager"
    with need("torch").device("meta"):
        try:
            return module._from_config(
                config, dtype=dtype, attn_implementation=attention, experts_implementation=None
            )
        except ValueError:  # one of its parts has no fused attention
            return module._from_config(
                config, dtype=dtype, attn_implementation="eager", experts_implementation=None
            )
