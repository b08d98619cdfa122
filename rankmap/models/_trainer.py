"""The usual step of transformers' `Trainer`, as a dry run."""

import inspect
import warnings
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from rankmap._core.errors import CannotPredictError, describe_error
from rankmap.models._fake import pretrained
from rankmap.models._fake.dry import DryTracer
from rankmap.models._fake.quantised import QuantisedLinear
from rankmap.models._fake.run import Run
from rankmap.models._gpus import Card
from rankmap.models._recording import Recording
from rankmap.models._size import Sized
from rankmap.models._source import need
from rankmap.models._training import OPTIMIZERS, Training

# The first has no optimizer state until its end, and the second cuts up the cache that it left.
_STEPS = 2
_MASKLESS = "rankmap_maskless"
_LORA_DROPOUT = 0.1  # any at all keeps a copy of each adapter's input


class SettingError(ValueError):
    """The model can't be trained as `Training` says."""


def record(sized: Sized, training: Training, context: int, batch: int, card: Card) -> Recording:
    run = Run(card)
    step = partial(_train, run.tracer, sized, training, (batch, context))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return run.record(step, may_use_outsiders=False)
    except SettingError as error:
        raise ValueError(str(error)) from None
    except ImportError:
        raise
    except Exception as error:  # a model may need values, or inputs other than tokens
        kind = CannotPredictError if isinstance(error, CannotPredictError) else ValueError
        cause = describe_error(error).partition("\n")[0][:300]
        raise kind(
            f"{type(sized.module).__name__} can't be trained on {batch} x {context:,} fake tokens "
            f"({cause}).\nCheck the context, or pass your own loop to rankmap.models.dry_run."
        ) from error


def _train(
    tracer: DryTracer, sized: Sized, training: Training, shape: tuple[int, int], device: Any
) -> None:
    inner = pretrained.build(sized, device)
    model = _prepared(inner, sized, training)
    for name, tensor in (*inner.named_parameters(), *inner.named_buffers()):
        if origin := tracer.origin_of(tensor):
            origin.module = name
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = getattr(torch.optim, OPTIMIZERS[training.optimizer])(trained, lr=1e-5)
    _fuse_attention(inner, tracer.notes)
    with ExitStack() as hooks:
        tracer.follow(inner, hooks)
        for _ in range(_STEPS):
            inputs = _inputs(inner, shape, device)
            _loss(tracer, model, inputs, training.autocast).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            model.zero_grad()


def _fuse_attention(model: Any, notes: dict[str, None]) -> None:
    """Flash attention takes a sliding window as a number, where torch's own needs a mask."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    has_window = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    if config._attn_implementation == "eager":
        notes["Attention isn't fused here, since this model or its config has it eager."] = None
    elif has_window and model._supports_flash_attn and model._supports_attention_backend:
        # transformers makes no mask for a kernel that it knows only by a name of ours.
        kernels = need("transformers").AttentionInterface
        kernels.register(_MASKLESS, kernels()["sdpa"])
        config._attn_implementation = _MASKLESS
        notes["A sliding window is counted as in flash attention, with no mask."] = None


def _loss(tracer: DryTracer, model: Any, inputs: dict[str, Any], autocast: str | None) -> Any:
    with torch.autocast("cuda", getattr(torch, autocast)) if autocast else nullcontext():
        output = model(**inputs)
    tracer.enter("")
    logits = output["logits"]
    if origin := tracer.origin_of(logits):
        origin.readers.add("")  # accelerate sends the outputs back to the first GPU
    if autocast:
        tracer.borrow([4 * logits.numel() * (logits.dtype != torch.float32)], [])  # and widens them
    return output["loss"]


def _inputs(model: Any, shape: tuple[int, int], device: Any) -> dict[str, Any]:
    """Packed sequences, which need no mask."""
    kind, config = type(model).__name__, model.config.get_text_config()
    taken = inspect.signature(model.forward).parameters
    if "labels" not in taken or kind.endswith("MultipleChoice"):
        raise SettingError(
            f"{kind} gives no loss for tokens and their labels.\nPass a model_class that does, "
            "such as AutoModelForCausalLM, or your own loop to rankmap.models.dry_run."
        )
    token = 3 if getattr(config, "pad_token_id", None) != 3 else 4  # any that isn't padding
    inputs = {"input_ids": torch.full(shape, token, device=device)}
    per_item = kind.endswith("SequenceClassification")
    inputs["labels"] = torch.zeros(
        shape[:1] if per_item else shape, dtype=torch.long, device=device
    )
    return inputs | ({"use_cache": False} if "use_cache" in taken else {})


def _prepared(model: Any, sized: Sized, training: Training) -> Any:
    model.train()
    if training.checkpointing:
        if not model.supports_gradient_checkpointing:
            raise SettingError(f"{type(model).__name__} has no checkpointing.\nLeave that out.")
        model.gradient_checkpointing_enable()
    if training.lora is None:
        frozen = {name for name, each in sized.module.named_parameters() if not each.requires_grad}
        for name, weight in model.named_parameters():
            weight.requires_grad_(name not in frozen)
        return model
    if sized.is_quantised:  # as in QLoRA, which makes all that passes between the layers float32
        for name, module in model.named_modules():
            if "norm" in f"{name} {type(module).__name__}".lower() and not module._modules:
                module.float()
    return _with_adapters(model, training)


def _with_adapters(model: Any, training: Training) -> Any:
    peft, targets = need("peft"), training.lora_targets
    kind = type(model).__name__
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    if targets is None and model.config.model_type not in usual:
        raise SettingError(f"peft has no usual LoRA targets for {kind}.\n{_choices(model)}")
    if targets and targets != ("all-linear",):
        names = [f".{name}" for name, _ in model.named_modules()]
        # peft passes over a wrong name in silence if another is right.
        for target in targets:
            if not any(name.endswith(f".{target}") for name in names):
                cause = f"The LoRA target {target!r:.80} matches no module of {kind}"
                raise SettingError(f"{cause}.\n{_choices(model)}")
    chosen = "all-linear" if targets == ("all-linear",) else targets and list(targets)
    config = peft.LoraConfig(r=training.lora, target_modules=chosen, lora_dropout=_LORA_DROPOUT)
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        cause = str(error).partition("\n")[0][:200]
        raise SettingError(
            f"peft refuses the LoRA targets {targets}: {cause}\n{_choices(model)}"
        ) from None
    for module in model.modules():
        if isinstance(getattr(module, "base_layer", None), QuantisedLinear) and training.autocast:
            module.cast_input_dtype_enabled = False  # as peft's own layer for bitsandbytes has it
    return adapted


def _choices(model: Any) -> str:
    linear = (
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
    )
    return f"Choose from {', '.join(list(dict.fromkeys(linear))[:20])}, or give all-linear."
