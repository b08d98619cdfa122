"""The measures of `dry_run` and `fit --train` in scripts/benchmark."""

import json
import sys
from statistics import median

from rankmap._core.records import MIB
from tests.driver.hardware import GIB
from tests.models import records

MEDIAN_GOALS = {"xmem": 0.03, "fms": 0.04}


def _summary(errors):
    sizes = [abs(error) for error in errors]
    return f"median {median(sizes):.1%}, worst {max(errors, key=abs):+.1%}"


def _is_wrong(run, fits):
    if run["device"] is None:
        return fits
    return records.had_room(run) and not fits


def training_records(machines):
    for source, predict in records.PREDICTORS.items():
        runs = records.runs(source)
        ours = {name: predict(run) for name, run in runs.items()}
        peaks = {"rankmap": {name: each.device for name, each in ours.items()}}
        verdicts = {"rankmap": {name: each.fits for name, each in ours.items()}}
        for peer in ("xMem", "DNNMem") if source == "xmem" else ():
            peaks[peer] = {name: run[peer] for name, run in runs.items()}
            verdicts[peer] = {name: run[f"{peer}_fits"] for name, run in runs.items()}
        rule = peaks["weights x 1.5"] = {name: each.rule_of_thumb for name, each in ours.items()}
        verdicts["weights x 1.5"] = {n: rule[n] <= run["card_mib"] * MIB for n, run in runs.items()}

        finished = [name for name, run in runs.items() if run["device"]]
        errors = {who: [peaks[who][n] / runs[n]["device"] - 1 for n in finished] for who in peaks}
        sizes = [abs(error) for error in errors["rankmap"]]
        figures = "; ".join(f"{who} {_summary(each)}" for who, each in errors.items())
        each = ", ".join(map("{} {:+.1%}".format, finished, errors["rankmap"]))
        holds = median(sizes) <= MEDIAN_GOALS[source] and max(sizes) <= 0.1
        yield holds, f"{source}, the device's peak in {len(finished)} runs: {figures} ({each})"

        if source == "fms":
            live = [ours[name].allocated / runs[name]["allocated"] - 1 for name in finished]
            each = ", ".join(f"{error:+.1%}" for error in live)
            yield median(map(abs, live)) <= 0.02, f"fms, live tensors: {_summary(live)} ({each})"

        wrong = {who: [n for n in runs if _is_wrong(runs[n], verdicts[who][n])] for who in peaks}
        counts = ", ".join(f"{who} {len(names)}" for who, names in wrong.items())
        ran_out = f"{len(runs) - len(finished)} ran out"
        text = f"{source}, wrong verdicts of {len(runs)} ({ran_out}): {counts} {wrong['rankmap']}"
        yield not wrong["rankmap"], text


# A whole `fit`, with its imports, its largest batch and its advice.
TIMED_FIT = """
import json, resource, sys, time
start = time.perf_counter()
from rankmap._cli import main
from rankmap.models import _trainer
record, traces = _trainer.record, []
_trainer.record = lambda *arguments: traces.append(1) or record(*arguments)
main(sys.argv[1:])
most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(json.dumps([time.perf_counter() - start, most, len(traces)]))
"""


def training_cost(machines):
    cluster, runs, found = machines.timed(), records.runs("fms"), []
    # On two cards the 70B model fits, so both have the same work: a plan and its largest batch.
    for name, cards in ("Mistral-7B-v0.1 qlora 4", 1), ("Llama-2-70b-hf qlora 4", 2):
        records.save_config(runs[name]["model"], cluster.folder / name)
        options = *records.options_of_fit(runs[name]), f"--simulate={cards}x80GiB"
        done = cluster.command(sys.executable, "-c", TIMED_FIT, "fit", name, *options)
        answer, figures = map(json.loads, done.stdout.splitlines())
        assert answer["fits"], answer["reason"]
        found.append(figures)
    (small, memory, _), (large, _, _) = found
    text = f"fit --train for a 7B model: {small:.1f} s and {memory / GIB:.2f} GiB"
    yield small < 30 and memory < 2 * GIB, text
    yield large <= 4 * small, f"the same for a 70B model / that: {large / small:.1f}"
    more = max(traces for _, _, traces in found) - 1
    yield more <= 4, f"further traces for the largest batch: {more}"
