"""`rankmap fit`: which GPUs a model would be placed on, and how full each would be."""

import json
from argparse import Namespace
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from rankmap import _vendors, testing
from rankmap._cli import Parser, complain, fit_training
from rankmap._cli.output import Screen, short_name
from rankmap._core.errors import DoesNotFitError, RankmapError
from rankmap._core.text import size
from rankmap._placement.device import Device
from rankmap._placement.process import PROCESS
from rankmap.models import _demand, _placement, _size
from rankmap.models._demand import Demand
from rankmap.models._training import Training
from rankmap.models._training_demand import TrainingDemand


def main(argv: list[str]) -> int:
    """The status is 1 if the model doesn't fit, and 2 if an argument is wrong."""
    parser = Parser("fit", "Show which GPUs a model would be placed on. No weights are downloaded.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hugging Face id")
    add("--dtype", metavar="D", help="such as bfloat16 (default: the model's own)")
    add("--bits", type=int, metavar="N", help="quantise to 4 or 8 bits")
    add("--overhead", type=float, default=1.5, metavar="X", help="room / size (default: 1.5)")
    add("--context", type=int, metavar="N", help="size the cache for N tokens, not the overhead")
    add("--batch", type=int, default=1, metavar="N", help="sequences at once, with --context")
    fit_training.add_options(add)
    add("--simulate", metavar="MACHINE", help="use a recorded file, or a shorthand such as 4x80GiB")
    add("--json", action="store_true", help="print one JSON document")
    try:
        options = parser.parse_args(argv)
        _demand.check_overhead(options.overhead)
        _demand.check_workload(options.context, options.batch)
        training = fit_training.training_in(options)
        with nullcontext() if options.simulate is None else testing.simulate(options.simulate):
            document = _plan(options, training)
    except (ValueError, ImportError, RankmapError) as error:
        return complain("fit", error, 1 if isinstance(error, RankmapError) else 2)
    if options.json:
        print(json.dumps(document))
    else:
        _show(document)
    return 0 if document["fits"] else 1


def _plan(options: Namespace, training: Training | None) -> dict[str, Any]:
    """Size the model and place it. The result is what --json prints."""
    simulated = PROCESS.state().machine.simulated
    sized = _size.measure(options.model, options.dtype, options.bits, None, bool(training))
    of_training = dict.fromkeys(["training", "peak", "largest_batch", "change"])
    demand: Demand
    if training:
        demand, of_training = fit_training.plan(options, sized, training)
    else:
        demand = _demand.demand_of(sized, options.overhead, options.context, options.batch)
        if not PROCESS.state().machine.visible_gpus().gpus:
            demand = demand.on_cpu()
    needs = demand.needs
    document = {
        "model": options.model,
        "simulated": simulated,
        "dtype": str(sized.dtype).removeprefix("torch."),
        "size": sized.total,
        "estimate": sized.is_estimate,
        "quantised": sized.is_quantised,
        "overhead": None if options.context else options.overhead,
        "needed": demand.nbytes,
        "context": options.context,
        "batch": options.batch,
        "cache": needs and needs.cache.total(),
        "working": needs and needs.working,
        "longest_context": needs and _longest_context(demand, options.batch),
        "model_context": options.context and _demand.own_limit(sized),
        **of_training,
        "remarks": demand.remarks,
    }
    try:
        placement, _ = _placement.place_model(demand, None, "auto", False)
    except DoesNotFitError as error:
        reason = str(error).partition("\n")[0]  # the rest is advice for Python callers
        return {**document, "fits": False, "reason": reason, "devices": [], "device_map": {}}
    devices = []
    rooms = placement.max_memory.items()
    for device, load, (key, room) in zip(placement.devices, placement._loads, rooms, strict=True):
        entry = {
            "kind": device.kind,
            "physical_index": None if device.kind == "cpu" else device.physical_index,
            "ordinal": None if device.kind == "cpu" else device.ordinal,
            "uuid": device.uuid,
            "name": device.name,
            "weights": load,
            "cache": needs and _cache_on(key, placement.device_map, needs.cache),
            "peak": _peak_on(device, demand),
            "budget": room,
        }
        devices.append(entry)
    outcome = {"reason": placement.reason, "devices": devices, "device_map": placement.device_map}
    return {**document, "fits": True, **outcome}


def _peak_on(device: Device, demand: Demand) -> int | None:
    if not isinstance(demand, TrainingDemand):
        return None
    return demand.peaks[None if device.kind == "cpu" else device].reserved


def _cache_on(device: int | str, homes: Mapping[str, int | str], cache: Mapping[str, int]) -> int:
    return sum(nbytes for name, nbytes in cache.items() if homes.get(name, homes.get("")) == device)


def _longest_context(demand: Demand, batch: int) -> int:
    """0 if not even one token fits."""

    def is_too_long(context: int) -> bool:
        try:
            _placement.place_model(demand.at(context), None, "auto", False)
        except DoesNotFitError:
            return True
        return False

    most = _demand.MOST_TOKENS // batch
    fitting, beyond = 0, demand.context
    while beyond <= most and not is_too_long(beyond):
        fitting, beyond = beyond, 4 * beyond
    between = range(fitting + 1, min(beyond, most + 1))
    return fitting + bisect_left(between, True, key=is_too_long)


def _show(document: dict[str, Any]) -> None:
    """Print `_plan`'s document for people."""
    screen = Screen()
    has_context = document["context"] is not None
    weights = f"{size(document['size'])} in {document['dtype']}"
    if document["quantised"]:
        about = "about " if document["estimate"] else ""
        weights = f"{about}{size(document['size'])} quantised"
    mark = ", on a simulated machine" if document["simulated"] else ""
    rule = "in all" if has_context else f"with overhead {document['overhead']:g}"
    screen.line(f"{document['model']}: {weights}, {size(document['needed'])} {rule}{mark}")
    if document["training"]:
        fit_training.show_parts(screen, document)
    elif has_context:
        _show_parts(screen, document)
    for remark in document["remarks"]:
        screen.line(f"{remark[0].upper()}{remark[1:]}.")
    screen.line()
    if not document["fits"]:
        screen.line(document["reason"])
        less = "a shorter --context, a smaller --batch" if has_context else "a lower --overhead"
        usual = f"Try a narrower --dtype, --bits, {less}, or more GPUs."
        screen.line(fit_training.advice(document) if document["training"] else usual)
        return
    first = document["devices"][0]
    figures = [key for key in ("weights", "cache", "peak", "budget") if first[key] is not None]
    rows = [_row(device, figures) for device in document["devices"]]
    screen.table(["GPU", "as", "model", *figures, "full"], rows)


def _row(device: dict[str, Any], figures: list[str]) -> list[str]:
    cells = ["-", "cpu"]
    if device["kind"] != "cpu":
        prefix = _vendors.of(device["kind"]).labels.device_prefix
        cells = [str(device["physical_index"]), f"{prefix}:{device['ordinal']}"]
    cells += [short_name(device["kind"], device["name"]), *(size(device[key]) for key in figures)]
    held = device["peak"] or device["weights"] + (device["cache"] or 0)
    return [*cells, f"{held / max(1, device['budget']):.0%}"]


def _show_parts(screen: Screen, document: dict[str, Any]) -> None:
    tokens = f"{document['batch']} x {document['context']:,} tokens"
    screen.line(f"  weights         {size(document['size'])}")
    screen.line(f"  cache           {size(document['cache'])} for {tokens}")
    screen.line(f"  working memory  about {size(document['working'])}")
    longest, own = document["longest_context"], document["model_context"]
    if not longest:
        screen.line("No context fits.")
    else:
        beyond = f", though the model was made for {own:,}" if own and own < longest else ""
        screen.line(f"The longest context that fits is {longest:,} tokens{beyond}.")
