"""The largest batch with which training fits, and the cheapest change if it doesn't."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rankmap._sizing.demand import largest_that
from rankmap.models._demand import MOST_TOKENS
from rankmap.models._size import Sized
from rankmap.models._training import Training
from rankmap.models._training_demand import TrainingDemand

_USUAL_RANK = 16


class Adviser:
    """`room` is that of all the devices together, and `fits` places a demand on them."""

    def __init__(
        self,
        demand_of: Callable[[Sized, Training, int], TrainingDemand],
        fits: Callable[[TrainingDemand], bool],
        room: int,
    ) -> None:
        self._demand_of, self._fits, self._room = demand_of, fits, room
        self._traced: dict[tuple[int, Training], dict[int, TrainingDemand]] = {}

    def largest_batch(self, demand: TrainingDemand, accumulates: bool = False) -> int:
        """0 if none fits. If it `accumulates`, this is for parts of the demand's batch.

        Each block grows in proportion to the batch, or not at all, so two dry runs give the blocks
        of any other. What those say is the largest is then run too.
        """
        is_fitting = not accumulates and self._fits(demand)
        if not is_fitting and (
            demand.batch == 1 or self._is_hopeless(demand.sized, demand.training)
        ):
            return 0
        traced = self._traced.setdefault((id(demand.sized), demand.training), {})
        traced[demand.batch] = demand

        def trace(batch: int) -> TrainingDemand:
            traced[batch] = self._demand_of(demand.sized, demand.training, batch)
            return traced[batch]

        def fits(tried: TrainingDemand) -> bool:
            if accumulates:
                tried = tried.with_batch(tried.batch, tried.recording.accumulating())
            return self._fits(tried)

        def at(batch: int) -> TrainingDemand:
            if batch in traced:
                return traced[batch]
            # torch leaves out some copies for a batch of 1, so that one shows nothing of others.
            anchors = sorted(traced.keys() - {1}, key=lambda each: abs(each - batch))
            if len(anchors) < 2:
                return trace(batch)
            near, far = anchors[:2]
            weight = (batch - near) / (far - near)
            recording = traced[near].recording.extended(traced[far].recording, weight)
            return demand.with_batch(batch, recording) if recording else trace(batch)

        low, most = 1, demand.batch - 1
        if is_fitting:
            low, most = demand.batch, MOST_TOKENS // demand.context
        while True:
            found = largest_that(lambda batch: fits(at(batch)), low, most)
            if not found or found in traced or fits(trace(found)):
                return found

    def cheapest_change(
        self, demand: TrainingDemand, largest: int, in_4_bits: Callable[[], Sized]
    ) -> tuple[Sized, Training, int] | None:
        """The weights, settings and batch that would fit. `largest` is the demand's own.

        Checkpointing and a smaller batch cost only time. LoRA changes what is learnt, and 4 bits
        the model itself, so each is tried only if nothing before it will do.
        """
        for sized, training in _ways(demand, in_4_bits):
            if self._is_hopeless(sized, training):
                continue
            is_as_asked = sized is demand.sized and training == demand.training
            with suppress(ValueError):  # the model may have no usual targets for LoRA
                frugal = training
                if sized.module.supports_gradient_checkpointing:
                    frugal = replace(training, checkpointing=True)
                tried = demand
                if not is_as_asked or frugal != training:
                    tried = self._demand_of(sized, frugal, demand.batch)
                if self._fits(tried):
                    may_do_without = frugal != training and not is_as_asked
                    if may_do_without and self._fits(
                        self._demand_of(sized, training, demand.batch)
                    ):
                        return sized, training, demand.batch
                    return sized, frugal, demand.batch
                if is_as_asked and largest and (batch := self.largest_batch(demand, True)):
                    return sized, training, batch
                if tried is not demand and (batch := self.largest_batch(tried, True)):
                    return sized, frugal, batch
        return None

    def _is_hopeless(self, sized: Sized, training: Training) -> bool:
        """Whether the weights, their gradients and their state are too much by themselves."""
        trained: list[Any] = []
        if not training.lora:
            trained = [each for each in sized.module.parameters() if each.requires_grad]
        copies = 1 if training.optimizer == "sgd" else 3
        return sized.total + copies * sum(sized.nbytes[id(each)] for each in trained) > self._room


def _ways(
    demand: TrainingDemand, in_4_bits: Callable[[], Sized]
) -> Iterator[tuple[Sized, Training]]:
    sized, training = demand.sized, demand.training
    yield sized, training
    if not training.lora:
        training = replace(training, lora=_USUAL_RANK)
        yield sized, training
    if not sized.is_quantised or sized.bits == 8:
        yield in_4_bits(), training
