"""`rankmap fit --train`: a training step's peak, and what to change if it doesn't fit."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from rankmap._budgets.budget import memory
from rankmap._cli.output import Screen
from rankmap._core.errors import DoesNotFitError
from rankmap._placement.process import PROCESS
from rankmap.models import _placement, _size
from rankmap.models._devices import parse_devices
from rankmap.models._dry_run import table_of
from rankmap.models._size import Sized
from rankmap.models._training import Training
from rankmap.models._training_advice import Adviser
from rankmap.models._training_demand import (
    TrainingDemand,
    check_training,
    traced_demand,
    training_demand,
)

_SETTINGS = "optimizer", "checkpointing", "lora", "lora_targets", "autocast"


def add_options(add: Callable[..., object]) -> None:
    add("--train", action="store_true", help="size a step of training, with --context")
    add("--optimizer", metavar="NAME", help="adamw (the default), adam or sgd")
    add("--checkpointing", action="store_const", const=True, help="repeat each layer's pass")
    add("--lora", type=int, metavar="RANK", help="train only LoRA's adapters; with --bits 4, QLoRA")
    add("--lora-targets", metavar="A,B", help="the modules that get them (default: peft's)")
    add("--autocast", metavar="DTYPE", help="mixed precision, in bfloat16 or float16")


def training_in(options: Namespace) -> Training | None:
    given = {key: value for key in _SETTINGS if (value := getattr(options, key)) is not None}
    if given and not options.train:
        key, value = next(iter(given.items()))
        option = f"--{key.replace('_', '-')}" + ("" if value is True else f" {value!s:.80}")
        raise ValueError(f"{option} counts only with --train.\nGive both.")
    if not options.train:
        return None
    if options.context is None:
        raise ValueError("--train needs --context.\nGive the tokens in each sequence.")
    training = Training(**given)
    check_training(training, options.context, options.bits)
    return training


def plan(
    options: Namespace, sized: Sized, training: Training
) -> tuple[TrainingDemand, dict[str, Any]]:
    """The demand as it lies on the devices, and its part of what --json prints."""
    state = PROCESS.state()
    caller, devices = state.caller(PROCESS.teams.of(None)), parse_devices("auto")

    def demand_of(sized: Sized, training: Training, batch: int) -> TrainingDemand:
        return traced_demand(state.machine, sized, training, options.context, batch)

    def in_4_bits() -> Sized:
        return _size.measure(options.model, options.dtype, 4, None, to_train=True)

    demand = training_demand(state.machine, sized, training, options.context, options.batch)
    if devices[0].kind == "cpu":
        demand = demand.on_cpu()
    placed, _ = _placement.divide(caller, devices, demand, auto=True)
    assert isinstance(placed, TrainingDemand)
    adviser = Adviser(demand_of, _fits, sum(memory(device).free for device in devices))
    largest, change = adviser.largest_batch(demand), None
    if largest < options.batch and (found := adviser.cheapest_change(demand, largest, in_4_bits)):
        change = list(_options_for(demand, *found))
    peak = {
        "allocated": sum(each.allocated for each in placed.peaks.values()),
        "reserved": placed.nbytes,
        "phase": max(placed.peaks.values(), key=lambda each: each.reserved).phase,
        "parts": placed.parts,
    }
    facts = {"training": asdict(training), "peak": peak, "largest_batch": largest, "change": change}
    return placed, facts


def _fits(demand: TrainingDemand) -> bool:
    try:
        _placement.place_model(demand, None, "auto", False)
    except DoesNotFitError:
        return False
    return True


def _options_for(
    asked: TrainingDemand, sized: Sized, training: Training, batch: int
) -> Iterator[str]:
    if training.checkpointing != asked.training.checkpointing:
        yield "--checkpointing"
    if batch != asked.batch:
        yield from ("--batch", str(batch))
    if training.lora != asked.training.lora:
        yield from ("--lora", str(training.lora))
    if sized is not asked.sized:
        yield from ("--bits", "4")


def show_parts(screen: Screen, document: dict[str, Any]) -> None:
    peak, largest = document["peak"], document["largest_batch"]
    tokens = f"{document['batch']} x {document['context']:,} tokens"
    screen.line(f"A step on {tokens} has its peak in the {peak['phase']}:")
    screen.block(table_of(peak["parts"]))
    screen.line(f"The largest batch that fits is {largest:,}." if largest else "No batch fits.")


def advice(document: dict[str, Any]) -> str:
    if (change := document["change"]) is None:
        return "No change of the settings makes it fit. Try a shorter --context, or more GPUs."
    ways = {
        "--checkpointing": "checkpointing",
        "--batch": f"a smaller batch, which AutoBatch.accumulate adds up to {document['batch']}",
        "--lora": "LoRA",
        "--bits": "4 bits",
    }
    words = "; ".join(ways[each] for each in change if each in ways)
    return f"The cheapest change that fits is {' '.join(change)} ({words})."
