"""`check`'s report, as a table that fits one screen and as JSON."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rankmap._cli.output import Screen
from rankmap._device import Device
from rankmap._probe.recorded import twin
from rankmap._rules import findings, shares
from rankmap._rules.findings import Finding, Survey
from rankmap._text import count, numbered, ranges, size

_MOST_ROWS = 12
_MOST_OF_A_CODE = 2
_STYLES = {"error": "bold red", "warning": "yellow", "note": "dim"}


def document(
    surveys: Sequence[Survey], found: Sequence[Finding], simulated: bool, preview: bool
) -> dict[str, Any]:
    return {
        "simulated": simulated,
        "ranks": [
            {
                "rank": survey.rank,
                "host": survey.host,
                "node": survey.node,
                "local_rank": survey.local_rank,
                "device": _device(survey, simulated, preview),
                "budget": survey.shares and survey.shares.nbytes,
                "sharers": survey.shares and survey.shares.sharers,
            }
            for survey in surveys
        ],
        "findings": [finding._asdict() for finding in found],
    }


def _device(survey: Survey, simulated: bool, preview: bool) -> dict[str, Any] | None:
    choice = survey.choice
    if choice is None:
        return None
    device, gpu = Device(choice, simulated), choice.gpu
    if gpu and preview and survey.node:
        gpu = twin(gpu, survey.host)
    return {
        "kind": device.kind,
        "physical_index": gpu and gpu.physical_index,
        "ordinal": gpu and choice.ordinal,
        "uuid": gpu.uuid if gpu else f"CPU-{survey.host}",
        "name": device.name,
        "reason": device.reason,
    }


def show(
    surveys: Sequence[Survey], found: Sequence[Finding], remarks: Sequence[str], explain: bool
) -> None:
    screen = Screen()
    nodes = findings.by_node(surveys)
    drivers = sorted({survey.machine.driver for survey in surveys} - {""})
    job = f"{count(len(surveys), 'rank')} on {count(len(nodes), 'node')}"
    screen.line(", ".join([job, *remarks, *drivers[:2]]))
    if any(survey.choice for survey in surveys):
        screen.line()
        rows = _rows(nodes)
        where = ["node"] if len(nodes) > 1 else []
        header = [*where, "rank", "GPU", "as", "model", "free", "sharers", "device", "host"]
        screen.table(header, [_cells(row, bool(where)) for row in rows[:_MOST_ROWS]])
        if more := rows[_MOST_ROWS:]:
            screen.line(f"and {count(sum(map(len, more)), 'more rank')}; --json lists them all")
    if explain:
        _explain(screen, surveys)
    if found:
        screen.line()
        _findings(screen, found, {survey.rank: survey.host for survey in surveys}, len(nodes) > 1)


def _kind(survey: Survey) -> tuple[object, ...]:
    """What must be alike for ranks to share a row. Figures may differ, and show as a range."""
    sharers = survey.shares.sharers["device"] if survey.shares else 0
    if survey.choice and (gpu := survey.choice.gpu):
        return gpu.name, sharers, gpu.physical_index, survey.choice.ordinal
    return bool(survey.choice), sharers


def _rows(nodes: list[list[Survey]]) -> list[list[Survey]]:
    shapes: dict[object, list[Survey]] = defaultdict(list)
    for node in nodes:
        shapes[tuple(map(_kind, node))] += node
    # One row for each GPU of each shape of node; if that is too long, one for each model.
    for detail in (4, 2):
        rows: dict[object, list[Survey]] = defaultdict(list)
        for number, members in enumerate(shapes.values()):
            for survey in members:
                rows[number, _kind(survey)[:detail]].append(survey)
        if len(rows) <= _MOST_ROWS:
            break
    return list(rows.values())


def _cells(row: list[Survey], with_nodes: bool) -> list[str]:
    cells = [ranges((survey.node for survey in row), 3)] if with_nodes else []
    cells.append(ranges((survey.rank for survey in row), 4))
    choices = [survey.choice for survey in row if survey.choice]
    if gpus := [choice.gpu for choice in choices if choice.gpu]:
        cells.append(ranges((gpu.physical_index for gpu in gpus), 3))
        cells.append(f"cuda:{ranges((choice.ordinal for choice in choices), 3)}")
        cells.append(gpus[0].name.removeprefix("NVIDIA ")[:40])
    else:
        cells += ["-", "cpu", "CPU"] if choices else ["-", "-", "no device"]
    budgets = [survey.shares for survey in row if survey.shares]
    cells.append(_span([survey.memory.free for survey in row if survey.memory]))
    cells.append(str(budgets[0].sharers["device"]) if budgets else "-")
    return cells + [_span([each.nbytes[tier] for each in budgets]) for tier in ("device", "host")]


def _span(figures: list[int]) -> str:
    if not figures:
        return "-"
    low, high = size(min(figures)), size(max(figures))
    return low if low == high else f"{low.removesuffix(high[-4:])} to {high}"


def _explain(screen: Screen, surveys: Sequence[Survey]) -> None:
    ranks: dict[str, list[int]] = defaultdict(list)
    for survey in surveys:
        if survey.choice:
            working = shares.explain(survey.shares) if survey.shares else ""
            ranks[f"{survey.choice.reason}\n{working}"].append(survey.rank)
    for text, numbers in ranks.items():
        reason, *lines = text.strip().split("\n")
        screen.block(["", f"{numbered('rank', numbers)}: {reason}", *(f"  {x}" for x in lines)])


def _findings(
    screen: Screen, found: Sequence[Finding], hosts: dict[int, str], name_hosts: bool
) -> None:
    totals = Counter(finding.code for finding in found)
    shown: Counter[str] = Counter()
    for code, severity, ranks, message in found:
        shown[code] += 1
        if shown[code] <= _MOST_OF_A_CODE:
            names = sorted({hosts[rank] for rank in ranks})
            where = f" on {' and '.join(names)}" if name_hosts and len(names) <= 2 else ""
            text = f"{numbered('rank', ranks)}{where}: {message} [{code}]"
        elif shown[code] == totals[code]:
            text = f"and {totals[code] - _MOST_OF_A_CODE} more; --json lists them all [{code}]"
        else:
            continue
        screen.line(text, f"{severity:9}", _STYLES[severity])
