"""How a model is to be trained."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rankmap._core.errors import whole_number

OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}  # with their classes in torch.optim
_AUTOCASTS = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float16": "float16", "fp16": "float16"}
_HIGHEST_RANK = 1 << 16


@dataclass(frozen=True, init=False)
class Training:
    """The settings of a training run that change its memory, for `plan_placement`.

    Args:
        optimizer: "adamw", "adam", or "sgd", which has no momentum.
        checkpointing: Whether each layer's forward pass is repeated in the backward pass.
        lora: The rank of LoRA's adapters, which alone are then trained.
        lora_targets: The names of the modules that get adapters, or "all-linear". The default is
            peft's own for the model.
        autocast: "bfloat16" or "float16", for mixed precision.

    Raises:
        ValueError: A setting is unknown, or `lora_targets` is given without `lora`.

    Example:
        >>> rankmap.models.Training(lora=16, lora_targets="q_proj,v_proj").lora_targets
        ('q_proj', 'v_proj')
    """

    __module__ = "rankmap.models"

    optimizer: str
    checkpointing: bool
    lora: int | None
    lora_targets: tuple[str, ...] | None
    autocast: str | None

    def __init__(
        self,
        optimizer: str = "adamw",
        *,
        checkpointing: bool = False,
        lora: int | None = None,
        lora_targets: str | Iterable[str] | None = None,
        autocast: Any = None,
    ) -> None:
        name = str(optimizer).strip().lower().removesuffix("_torch")  # as Trainer has it
        if name not in OPTIMIZERS:
            raise ValueError(
                f"optimizer is {optimizer!r:.80}; it must be 'adamw', 'adam' or 'sgd'.\nFor any "
                "other, write the loop, and pass it to rankmap.models.dry_run."
            )
        if not isinstance(checkpointing, bool):
            raise TypeError(f"checkpointing is {checkpointing!r:.80}; it must be True or False.")
        if lora is not None and (lora := whole_number("lora", lora, 1)) > _HIGHEST_RANK:
            raise ValueError(
                f"lora is {lora}; an adapter's rank must be at most {_HIGHEST_RANK:,}."
            )
        if lora is None and lora_targets is not None:
            raise ValueError(
                f"lora_targets is {lora_targets!r:.80}, which counts only with lora.\nGive the "
                "adapters' rank too."
            )
        vars(self).update(
            optimizer=name,
            checkpointing=checkpointing,
            lora=lora,
            lora_targets=None if lora_targets is None else _names(lora_targets),
            autocast=None if autocast is None else _autocast(autocast),
        )


def _names(targets: Any) -> tuple[str, ...]:
    parts = targets.split(",") if isinstance(targets, str) else targets
    parts = list(parts) if isinstance(parts, Iterable) else [parts]
    if not all(isinstance(each, str) for each in parts):
        raise TypeError(f"lora_targets is {targets!r:.80}; it must be the names of modules.")
    if not (names := tuple(dict.fromkeys(filter(None, map(str.strip, parts))))):
        raise ValueError(f"lora_targets is {targets!r:.80}, which names no module.")
    return names


def _autocast(dtype: Any) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if name not in _AUTOCASTS:
        raise ValueError(f"autocast is {dtype!r:.80}; it must be bfloat16, float16 or None.")
    return _AUTOCASTS[name]
