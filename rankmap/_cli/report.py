"""`rankmap report`: what a folder of logs says of a job's memory."""

import json
import os
import time
from collections.abc import Sequence
from typing import Any

from rankmap._cli.arguments import Parser, check_picture, complain
from rankmap._watch import reading, summary
from rankmap._watch.summary import Rank


def main(argv: list[str]) -> int:
    parser = Parser("report", "Read the logs that exec --log or watch(log=) wrote.")
    parser.add_argument("folder", metavar="DIR", help="during the run or after it")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--plot", metavar="FILE", help="draw memory over time, as .svg or .png")
    try:
        options = parser.parse_args(argv)
        if options.plot is not None:
            check_picture("--plot", options.plot)
        names = reading.names_in(options.folder)
    except ValueError as error:
        return complain("report", error, 2)
    except OSError as error:
        return complain("report", f"can't read the folder {options.folder!r}: {error.strerror}", 2)

    ranks, skipped = [], {}
    for name in names:
        if isinstance(log := reading.read(options.folder, name), str):
            skipped[name] = log
        else:
            ranks.append(summary.of_rank(log, time.time(), options.plot is not None))
    jobs = summary.by_job(ranks)
    if options.json:
        print(json.dumps(_document(jobs, skipped)))
    else:
        from rankmap._cli import report_text

        report_text.show(jobs, skipped)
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
                "stopped_first": [each.rank for each in summary.first_to_stop(job)],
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
