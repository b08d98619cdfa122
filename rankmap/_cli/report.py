"""`rankmap report`: what a folder of logs says of a job's memory."""

import json
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rankmap._cli import Parser, check_picture, complain
from rankmap._cli.output import Screen
from rankmap._core.text import count, duration, numbered, ranges, size
from rankmap._watch import logfile, summary
from rankmap._watch.blame import (
    AT_ONCE_SECONDS,
    first_to_stop,
    mark_the_kernels_victims,
    stopped_together,
)
from rankmap._watch.summary import TIERS, Rank, title

_MOST_ROWS, _MOST_JOBS, _MOST_NAMES = 8, 2, 3


def main(argv: list[str]) -> int:
    """Read the folder's logs, print what they say, and plot the latest job if asked to."""
    parser = Parser("report", "Read the logs that exec --log or watch(log=) wrote.")
    parser.add_argument("folder", metavar="DIR", help="during the run or after it")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--plot", metavar="FILE", help="draw memory over time, as .svg or .png")
    try:
        options = parser.parse_args(argv)
        if options.plot is not None:
            check_picture("--plot", options.plot)
        names = logfile.names_in(options.folder)
    except ValueError as error:
        return complain("report", error, 2)
    except OSError as error:
        return complain("report", f"can't read the folder {options.folder!r}: {error.strerror}", 2)

    ranks, skipped = [], {}
    for name in names:
        if isinstance(log := logfile.read(options.folder, name), str):
            skipped[name] = log
        else:
            ranks.append(summary.of_rank(log, time.time(), options.plot is not None))
    jobs = summary.by_job(ranks)
    for job in jobs:
        mark_the_kernels_victims(job)
    if options.json:
        print(json.dumps(_document(jobs, skipped)))
    else:
        _show(jobs, skipped)
    if not jobs:
        where = os.path.abspath(options.folder)
        cure = "Start the job with rankmap exec --log DIR, or use watch(log=DIR)."
        return complain("report", f"{where!r} has no log that can be read.\n{cure}", 1)
    if options.plot is not None:
        from rankmap._cli import report_plot

        try:
            report_plot.draw(jobs[-1], options.plot)
        except OSError as error:
            return complain("report", f"can't write {options.plot!r}: {error.strerror}", 2)
    return 0


def _document(jobs: Sequence[Sequence[Rank]], skipped: dict[str, str]) -> dict[str, Any]:
    return {
        "jobs": [
            {
                "job": job[0].job,
                "size": job[0].ranks,
                "started": min(each.started for each in job),
                "out_of_memory": any(each.ran_out or each.lost_a_process for each in job),
                "stopped_first": [each.rank for each in first_to_stop(job)],
            }
            for job in jobs
        ],
        "ranks": [_entry(each) for job in jobs for each in job],
        "skipped": [{"file": name, "reason": reason} for name, reason in skipped.items()],
    }


def _entry(each: Rank) -> dict[str, Any]:
    same = "job", "rank", "host", "uuid", "peak", "share", "last_seen", "state", "status", "asked"
    return {
        **{key: getattr(each, key) for key in same},
        "error": each.error or None,
        "out_of_memory": bool(each.ran_out),
        "ran_out_of": each.ran_out or None,
        "nearly_full": each.nearly_full or None,
        "growth": {
            tier: {"bytes_per_second": round(rate), "seconds_left": left and round(left)}
            for tier, (rate, left) in each.growth.items()
        },
    }


def _show(jobs: Sequence[Sequence[Rank]], skipped: Mapping[str, str]) -> None:
    screen = Screen()
    if earlier := jobs[:-_MOST_JOBS]:
        if len(earlier) > _MOST_ROWS:
            screen.line(f"{count(len(earlier) - _MOST_ROWS, 'older job')}: see --json")
        for job in earlier[-_MOST_ROWS:]:
            remark = ", out of memory" if any(each.ran_out for each in job) else ""
            screen.line(title(job) + remark)
    for number, job in enumerate(jobs[-_MOST_JOBS:]):
        if number or earlier:
            screen.line()
        screen.line(title(job))
        screen.line()
        _table(screen, job)
        screen.line()
        for line in (*_ending(job), *_verdict(job), *_growth(job), *_gaps(job)):
            screen.line(line)
    reasons = defaultdict(list)
    for name, reason in skipped.items():
        reasons[reason].append(name)
    for reason, names in list(reasons.items())[:_MOST_ROWS]:
        screen.line(f"Skipped {_some(names)}: {reason}.")


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _who(ranks: Sequence[Rank]) -> str:
    hosts = list(dict.fromkeys(each.host for each in ranks))
    return f"{numbered('rank', (each.rank for each in ranks))} on {_some(hosts)}"


def _fullness(each: Rank, tier: str) -> float:
    peak, share = each.peak[tier], each.share[tier]
    return peak / share if peak and share else 0


def _state(each: Rank) -> str:
    if each.ran_out:
        return "out of memory"
    if each.state == "killed" and each.status in {-number for number in signal.Signals}:
        return signal.Signals(-(each.status or 0)).name
    if each.error:
        return each.error[:30]
    return f"status {each.status}" if each.state == "failed" else each.state


def _table(screen: Screen, job: Sequence[Rank]) -> None:
    """A row for each rank or, if that is too long, for ranks of like state and fullness."""
    groups = defaultdict(list)
    for each in job:
        likeness = [(round(5 * _fullness(each, t)), each.peak[t] is None) for t in TIERS]
        key = each.rank if len(job) <= _MOST_ROWS else (_state(each), *likeness)
        groups[key].append(each)

    def urgency(group: list[Rank]) -> tuple[bool, float]:
        fullest = max(_fullness(each, tier) for each in group for tier in TIERS)
        return not (group[0].ran_out or group[0].error), -fullest

    shown = list(groups.values())
    if len(shown) > _MOST_ROWS:
        shown.sort(key=urgency)
        rest = [each for group in shown[_MOST_ROWS - 1 :] for each in group]
        shown = [*shown[: _MOST_ROWS - 1], rest]
    header = ["rank", "host", "GPU", "device peak", "of share", "host peak", "of share", "state"]
    screen.table(header, map(_row, shown))


def _gpus(group: Sequence[Rank]) -> str:
    on_gpus = [each for each in group if each.gpu is not None]
    if all(each.tile is None for each in on_gpus):
        return ranges((each.gpu for each in on_gpus if each.gpu is not None), 2) or "-"
    names = {f"{each.gpu}" if each.tile is None else f"{each.gpu}.{each.tile}" for each in on_gpus}
    return ", ".join(sorted(names)) if len(names) <= 2 else count(len(names), "GPU")


def _row(group: Sequence[Rank]) -> list[str]:
    """The peaks are those of the group's fullest rank."""
    hosts, states = {each.host for each in group}, {_state(each) for each in group}
    cells = [
        ranges((each.rank for each in group), 3),
        group[0].host[:24] if len(hosts) == 1 else count(len(hosts), "host"),
        _gpus(group),
    ]
    for tier in TIERS:
        worst = max(group, key=lambda each: (_fullness(each, tier), each.peak[tier] or 0))
        peak, share = worst.peak[tier], worst.share[tier]
        part = "" if peak is None else f"{_fullness(worst, tier):.0%} of "
        absent = "-" if tier == "device" and worst.uuid is None else "unknown"
        cells.append(absent if peak is None else size(peak))
        cells.append(f"{part}{size(share)}" if share else "-")
    return [*cells, states.pop() if len(states) == 1 else "various"]


def _ending(job: Sequence[Rank]) -> Iterator[str]:
    first, running = first_to_stop(job), [each for each in job if each.state == "running"]
    if not first:
        yield f"Still running: {_who(running)}." if running else "Every rank finished."
        return
    at = duration(first[0].last_seen - min(each.started for each in job))
    how = {"silent": "its log just stops", "ended": "status unknown"}.get(first[0].state)
    text = f"Stopped first: {_who(first)}, after {at} ({how or _state(first[0])})."
    is_explained = first[0].error or (first[0].ran_out and not first[0].rivals)
    if not is_explained and len(stopped_together(job, AT_ONCE_SECONDS)) > len(first):
        text += " Others followed at once, so the order may be the launcher's."
    if running:
        text += f" Still running: {numbered('rank', (each.rank for each in running))}."
    yield text


def _verdict(job: Sequence[Rank]) -> Iterator[str]:
    victims = [each for each in job if each.ran_out]
    for tier in TIERS:
        if told := [each for each in victims if each.ran_out == tier and each.error]:
            asked = f", asking for {size(told[0].asked)}" if told[0].asked else ""
            yield f"Out of {tier} memory: {_who(told)}{asked}."
    if killed := [each for each in victims if not each.error]:
        rivals = {rank for each in killed for rank in each.rivals} - {each.rank for each in killed}
        doubt = f", or else {numbered('rank', rivals)}, which ended with it" if rivals else ""
        yield f"Out of host memory: the kernel killed {_who(killed)}{doubt}."
    if victims:
        return
    suspects = [each for each in stopped_together(job) if each.nearly_full and not each.error]
    if suspects:
        tier = suspects[0].nearly_full
        yield f"Memory may have run out: {_who(suspects)} stopped with the {tier} nearly full."
    if others := [each for each in job if each.lost_a_process]:
        yield f"Out of host memory: the kernel killed a process in the cgroup of {_who(others)}."
    if not suspects and not others:
        yield "No sign that memory ran out."


def _growth(job: Sequence[Rank]) -> Iterator[str]:
    for tier in TIERS:
        if growing := [each for each in job if tier in each.growth]:
            worst = min(growing, key=lambda each: each.growth[tier].seconds_left or 0)
            rate, left = worst.growth[tier]
            whose = f"rank {worst.rank} " if len(growing) > 1 else ""
            verb = "leaves" if worst.state == "running" else "would have left"
            rest = "" if left is None else f", which {verb} about {duration(left)}"
            yield (
                f"Steady growth of {tier} memory: {_who(growing)}; {whose}at "
                f"{size(round(rate * 60))} a minute{rest}."
            )


def _gaps(job: Sequence[Rank]) -> Iterator[str]:
    sampled = (each for each in job if each.uuid and each.peak["host"] is not None)
    if untold := [each for each in sampled if each.peak["device"] is None]:
        yield f"The driver didn't tell the own use of {_who(untold)}."
    if len(job) < job[0].ranks:
        have = {each.rank for each in job}
        lacking = (rank for rank in range(min(job[0].ranks, 1 << 20)) if rank not in have)
        yield f"No log from {numbered('rank', lacking)}."
