"""The room that training needs on each GPU, from a dry run of the whole model."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from rankmap._core.text import size
from rankmap._node.machine import Machine
from rankmap._placement.device import Device, assignment_of
from rankmap.models import _packing
from rankmap.models._demand import Demand, require_tokens
from rankmap.models._gpus import card_of, limit_of
from rankmap.models._layers import homes_of, layer_of, layers_of
from rankmap.models._recording import RETURNED, Figures, Origin, Recording
from rankmap.models._size import Sized
from rankmap.models._training import Training


class TrainingDemand(Demand):
    """No sum of layers gives a GPU's peak, so a placement is tried, and corrected until it holds.

    Each layer's load is what it has when the whole model has the most, which is a lower bound.
    """

    def __init__(
        self, sized: Sized, training: Training, context: int, batch: int, recording: Recording
    ) -> None:
        super().__init__(sized, layers_of(sized), 1.0)
        self.training, self.recording = training, recording
        self.context, self.batch, self._needs_a_mask = context, batch, False
        self._layer_of = cache(partial(layer_of, homes=homes_of(self.layers)))
        self.peaks: Mapping[Device | None, Figures] = {None: recording.figures()}
        loads = Counter[str]()
        for module, nbytes in self.peaks[None].by_module.items():
            loads[self._layer_of(module)] += nbytes
        self.load = _packing.Load(tuple(loads[layer.names[0]] for layer in self.layers), 1.0)
        self.nbytes = self.peaks[None].reserved

    def with_batch(self, batch: int, recording: Recording) -> "TrainingDemand":
        return TrainingDemand(self.sized, self.training, self.context, batch, recording)

    def on_cpu(self) -> "TrainingDemand":
        demand = self.with_batch(self.batch, self.recording)
        demand.is_on_cpu = True
        return demand

    def tried(
        self, machine: Machine, homes: Sequence[Device] | None, rooms: Mapping[Device, int]
    ) -> "TrainingDemand":
        demand = copy.copy(self)
        demand._needs_a_mask = False
        if homes is None:
            if rooms:  # it would have given back its cache before it failed
                limit = sum(_limit(machine, *each) for each in rooms.items())
                demand.peaks = {None: self.recording.figures(limit)}
                demand.nbytes = demand.peaks[None].reserved
            return demand
        by_layer = {layer.names[0]: home for layer, home in zip(self.layers, homes, strict=True)}
        planned, besides = _packing.load_of(self.load.layers, homes), dict(self.load.besides)
        first = min(device.ordinal for device in planned)
        peaks: dict[Device | None, Figures] = {}
        for device, load in planned.items():
            here = {name for name, home in by_layer.items() if home == device}
            has_the_inputs = device.ordinal == first
            limit = _limit(machine, device, rooms[device])
            peaks[device] = self.recording.figures(limit, self._is_in(here, has_the_inputs))
            if peaks[device].reserved > rooms[device]:
                besides[device.uuid] = peaks[device].reserved - load
        demand.peaks, demand.load = peaks, self.load._replace(besides=besides)
        demand.nbytes = sum(each.reserved for each in peaks.values())
        # Trainer takes all the GPUs for a model that is on one, and puts the inputs on the first.
        is_one_of_several = len(planned) == 1 and len(machine.visible_gpus().gpus) > 1
        demand._needs_a_mask = is_one_of_several or first > 0
        return demand

    def _is_in(self, layers: set[str], has_the_inputs: bool) -> Callable[[Origin], bool]:
        """A block that a layer on another GPU reads is copied there."""

        def is_here(origin: Origin) -> bool:
            if origin.module == RETURNED:
                has_it = origin.copy_of is not None and self._layer_of(origin.copy_of) in layers
                return has_the_inputs and not has_it
            if self._layer_of(origin.module) in layers:
                return True
            return any(self._layer_of(each) in layers for each in origin.readers)

        return is_here

    def beyond_the_load(self, homes: Sequence[Device]) -> dict[str, int]:
        planned = _packing.load_of(self.load.layers, homes) if homes else {}
        return {
            device.uuid: max(0, self.peaks[device].reserved - self.load.room_for(device.uuid, load))
            for device, load in planned.items()
        }

    @property
    def parts(self) -> Counter[str]:
        parts = Counter[str]()
        for figures in self.peaks.values():
            parts.update(figures.parts)
        return parts

    @property
    def arithmetic(self) -> str:
        terms = " + ".join(f"{size(n)} of {part}" for part, n in self.parts.items() if n)
        return f"{terms} = {size(self.nbytes)}"

    @property
    def remarks(self) -> list[str]:
        assumed = "training is taken to have packed sequences and fused attention"
        if self.sized.bits == 4:
            assumed += ", QLoRA's NF4 with double quantisation"
        if self.sized.is_quantised:
            assumed += ", and float32 for the weights that aren't quantised"
        remarks = [assumed, *super().remarks]
        remarks += (note[0].lower() + note[1:].rstrip(".") for note in self.recording.notes)
        if self.is_on_cpu:
            remarks.append("the figures are those of a GPU's kernels, and the CPU's may take more")
        elif self._needs_a_mask:
            remarks.append("a lone Trainer would use the other GPUs too, so hide them with a mask")
        return remarks

    @property
    def cures(self) -> str:
        cures = []
        if not self.training.checkpointing:
            cures.append("checkpointing")
        if self.batch > 1:
            cures.append("a smaller batch with AutoBatch.accumulate")
        if not self.training.lora:
            cures.append("LoRA")
        if not self.sized.is_quantised:
            cures.append("4 bits")
        return f"Use {', '.join([*cures, 'a shorter context'])}"


def _limit(machine: Machine, device: Device, room: int) -> float:
    return limit_of(machine, assignment_of(device, machine).gpu, room)


def check_training(training: Any, context: int | None, bits: Any) -> None:
    """Before the model is looked for."""
    if training is not None and not isinstance(training, Training):
        raise TypeError(f"training is {training!r:.80}; it must be a rankmap.models.Training.")
    if training and context is None:
        raise ValueError("Training needs a context.\nGive the tokens in each sequence.")
    if training and bits is not None and not training.lora:
        raise ValueError(
            f"bits is {bits!r:.20}, and quantised weights can't be trained.\nGive lora a rank, to "
            "train adapters beside them, or leave bits out."
        )


def training_demand(
    machine: Machine, sized: Sized, training: Training, context: int, batch: int
) -> TrainingDemand:
    cure = "For LoRA, pass the base model and give lora a rank. Or pass your own loop to dry_run"
    require_tokens(sized.module, "training", cure)
    _require_as_configured(sized, cure)
    if sized.is_quantised and not training.lora:
        raise ValueError(
            f"{type(sized.module).__name__} is quantised, and such weights can't be trained.\nGive "
            "lora a rank, to train adapters beside them."
        )
    return traced_demand(machine, sized, training, context, batch)


def traced_demand(
    machine: Machine, sized: Sized, training: Training, context: int, batch: int
) -> TrainingDemand:
    """For a model that `training_demand` has accepted, since checking one builds it again."""
    from rankmap.models._trainer import record

    card = card_of(machine, next(iter(machine.visible_gpus().gpus), None))
    recording = record(sized, training, context, batch, card)
    return TrainingDemand(sized, training, context, batch, recording)


def _require_as_configured(sized: Sized, cure: str) -> None:
    """The step runs on a model that is built from the config, so a loaded one must be like that."""
    kind = type(sized.module).__name__
    if getattr(sized.module, "is_quantized", False):
        raise ValueError(
            f"This {kind} is loaded and quantised, which hides its weights' shapes.\nPass its name "
            "or its folder, with bits."
        )
    own, built = (
        {(name, weight.shape) for name, weight in module.named_parameters()}
        for module in (sized.module, sized.rebuilt())
    )
    if unlike := sorted(own - built) or sorted(built - own):
        raise ValueError(
            f"This {kind} isn't as its config describes it, for one in {unlike[0][0]}.\n{cure}."
        )
