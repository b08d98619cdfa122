"""The usual step of transformers' `Trainer`, as a dry run."""

import inspect
import re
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
from rankmap.models._recording import FORWARD, RETURNED, Origin, Recording
from rankmap.models._size import Sized
from rankmap.models._source import need
from rankmap.models._training import OPTIMIZERS, Training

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
            f"({cause}).\nIf the context is within the model's limit, pass your own loop to "
            "rankmap.models.dry_run."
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
    if not trained:
        raise SettingError(
            f"Every weight of this {type(inner).__name__} is frozen.\nGive lora a rank."
        )
    if training.autocast == "float16" and any(each.dtype == torch.float16 for each in trained):
        raise SettingError(
            "autocast is float16, and Trainer can't unscale the gradients of float16 weights.\nUse "
            "float32 as the dtype, or bfloat16 for both."
        )
    optimizer = getattr(torch.optim, OPTIMIZERS[training.optimizer])(trained, lr=1e-5)
    _fuse_attention(inner, tracer.notes)
    with ExitStack() as hooks:
        tracer.follow(inner, hooks)
        # The first step has no optimizer state until its end, and the second cuts up its cache.
        for _ in range(2):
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
        note = "A sliding window is counted as in flash_attention_2; sdpa's mask takes more."
        notes[note] = None


def _loss(tracer: DryTracer, model: Any, inputs: dict[str, Any], autocast: str | None) -> Any:
    with torch.autocast("cuda", getattr(torch, autocast)) if autocast else nullcontext():
        output = model(**inputs)
    tracer.enter("")
    logits = output.get("logits")
    if logits is not None and (origin := tracer.origin_of(logits)):
        # accelerate sends the outputs back to the inputs' GPU, and there undoes autocast.
        copies = [(logits.nbytes, Origin(RETURNED, FORWARD, copy_of=origin.module))]
        if autocast and logits.dtype != torch.float32:
            copies.append((4 * logits.numel(), Origin(RETURNED, FORWARD)))
        tracer.settle()
        tracer.hold_briefly(copies)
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
    per_item = kind.endswith("SequenceClassification")
    if per_item:  # any tokenizer has a pad token, and any kind of label takes as little
        config.pad_token_id, config.problem_type = config.pad_token_id or 0, None
    inputs = {"input_ids": torch.full(shape, token, device=device)}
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
    if sized.is_quantised:  # as in peft's prepare_model_for_kbit_training
        model.float()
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
    config = peft.LoraConfig(r=training.lora, target_modules=chosen)
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        cause = " ".join(str(error).split())
        cause = re.sub(r"\(.*\) is not supported.*", " is not supported.", cause)[:200]
        which = f"the LoRA targets {targets}" if targets else "its usual LoRA targets"
        raise SettingError(f"peft refuses {which}: {cause}\n{_choices(model)}") from None
    for module in list(model.modules()):
        if hasattr(module, "lora_dropout") and not hasattr(module, "parameter_name"):
            module.lora_dropout["default"] = torch.nn.Dropout(_LORA_DROPOUT)  # experts take none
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
