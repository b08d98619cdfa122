"""The report of a rank's error."""

import re
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from rankmap import _frameworks
from rankmap._batching.oom import linked
from rankmap._core import processes
from rankmap._core.errors import describe_error
from rankmap._core.records import Gpu
from rankmap._core.text import count, host_name, plain, size
from rankmap._frameworks.base import Usage
from rankmap._machine.machine import Machine
from rankmap._machine.occupancy import Occupancy
from rankmap._ranks import identity
from rankmap._rules.cures import Shortage, cure
from rankmap._rules.sharing import MARGIN
from rankmap._watch.place import Place, is_own, resident, share_of

_ASKED = re.compile(
    r"allocat\w* (?:request for )?([0-9][0-9,]{0,26}\.?[0-9]{0,9}) ?(?:bytes|B\b|([KMGTPE])i?B)",
    re.IGNORECASE,
)
_HOST = re.compile(r"CPUAllocator|host[ _]?(memory|alloc)|MallocHost|pinned|Errno 12", re.I)
_DEVICE = re.compile(r"cuda|cupy|\bhip|rocm|xpu|gpu|rmm|device|\bcu[a-z]+_status", re.I)
_MOST_OTHERS = 6


class Diagnosis(NamedTuple):
    lines: list[str]
    facts: dict[str, Any]  # for the log


def headline(error: BaseException, place: Place, rank: int, ranks: int, ran_out: bool) -> str:
    gpus = [f"GPU {gpu.number} ({gpu.name}, {gpu.uuid})" for gpu in place.gpus[:1]]
    if len(place.gpus) > 1:
        gpus.append(count(len(place.gpus) - 1, "other"))
    where = " and ".join(gpus) or ("no GPU" if place.mine else "an unknown GPU")
    what = "ran out of memory" if ran_out else f"failed with {type(error).__name__}"
    return plain(f"rankmap: rank {rank} of {ranks} on {host_name()}, with {where}, {what}.")


def trace(error: BaseException) -> list[str]:
    text = "".join(traceback.format_exception(error))
    return [plain(line.expandtabs()) for line in text.rstrip("\n").split("\n")]


def asked_for(error: BaseException) -> int:
    """The size of the failed allocation, or 0 if the error doesn't say."""
    for each in linked(error):
        if found := _ASKED.search(describe_error(each)):
            unit = 1 << 10 * " KMGTPE".index((found[2] or " ").upper())
            return int(float(found[1].replace(",", "")) * unit)
    return 0


def tier_of(error: BaseException, place: Place) -> str:
    """Whether "device" or "host" memory ran out."""
    errors = list(linked(error))
    text = " ".join(f"{type(each).__module__} {describe_error(each)}" for each in errors)
    if not place.gpus or _HOST.search(text):
        return "host"
    is_pythons = any(isinstance(each, MemoryError) for each in errors) or "bad_alloc" in text
    return "host" if is_pythons and not _DEVICE.search(text) else "device"


def diagnose(error: BaseException, machine: Machine, place: Place, peak: int | None) -> Diagnosis:
    """`peak` is the most device memory that a log has seen the rank hold."""
    asked = asked_for(error)
    facts: dict[str, Any]
    if tier_of(error, place) == "host" or place.gpus[0].unified:
        rows, facts = list(_on_the_host(machine, place, asked)), {}
    else:
        looks = {gpu: machine.occupancy(gpu) for gpu in place.gpus}
        named = re.search(r"\bGPU ([0-9]+) has", describe_error(error))  # torch's ordinal
        gpu = next(
            (each for each in looks if named and machine.ordinal(each) == int(named[1])),
            min(looks, key=lambda each: getattr(looks[each].reading, "free", 0)),
        )
        rows, facts = _on_a_gpu(machine, place, gpu, looks[gpu], asked, peak)
    rows.insert(0, ("asked for", size(asked) if asked else "the error doesn't say"))
    return Diagnosis([plain(f"  {label:13}{text}") for label, text in rows], facts)


def _on_the_host(machine: Machine, place: Place, asked: int) -> Iterator[tuple[str, str]]:
    held, limit = resident("VmRSS"), machine.tightest_memory(None)
    yield "held", f"{size(held)} of host memory, and {size(resident('VmHWM'))} at its peak"
    yield "its share", size(place.host) if place.host else "unknown"
    yield "the limit", f"{limit.source}, with {size(limit.free)} free of {size(limit.total)}"
    is_vast = held + asked > limit.total or (not asked and limit.free > limit.total // 10)
    if limit.kind == "rlimit":
        yield "likely cure", f"a smaller problem, or a higher {limit.source} (see ulimit)."
    elif is_vast or limit.used - held < limit.total // 10:
        yield "likely cure", "a smaller problem, or more memory for the job."
    else:
        others = size(max(0, limit.used - held))
        yield "likely cure", f"fewer sharers on this node, where others hold {others}."


def _usage(machine: Machine, gpu: Gpu) -> Usage:
    """What the imported frameworks' allocators have on a GPU, together."""
    ordinal = machine.ordinal(gpu)
    if ordinal is None or not machine.may_be_open(gpu, ordinal):
        return Usage()
    each = [one.usage(ordinal) for one in _frameworks.imported() if one.kind() == gpu.kind]
    rooms = [one.under_cap for one in each if one.under_cap is not None]
    held, cached = sum(one.held for one in each), sum(one.cached for one in each)
    peak = sum(one.peak or one.held for one in each) if any(one.peak for one in each) else None
    return Usage(held, cached, peak, min(rooms, default=None))


def _on_a_gpu(
    machine: Machine, place: Place, gpu: Gpu, look: Occupancy, asked: int, logged: int | None
) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    usage, told = _usage(machine, gpu), look.held_by(is_own)
    held = usage.held if told is None else told
    peak = max(held + (usage.peak or usage.held) - usage.held, logged or 0)
    doubt = "" if usage.peak or logged else " or more; only a log would tell"
    known = "" if told is not None else " in its allocators; the driver can't tell its whole use"
    unused = f" ({size(usage.cached)} of it unused)" if usage.cached else ""
    rows = [("held", f"{size(held)}{known}{unused}"), ("its peak", f"{size(peak)}{doubt}")]
    if len(place.gpus) > 1:
        rows.insert(0, ("on", f"GPU {gpu.number}"))
    share = share_of(look, place.sharers) or place.device
    if share is None or look.reading is None:
        return [*rows, ("its share", "unknown, since the GPU's memory can't be read")], {}
    _, total, free, used, *_ = look.reading
    sharing = f"as one of {place.sharers} ranks" if place.sharers > 1 else "as the only rank"
    rows.append(("its share", f"{size(share)}, {sharing} on a GPU of {size(total)}"))
    rows.append(("free", size(free)))
    others = list(_others(look, used - held, told is not None)) or ["nobody"]
    rows += [("" if n else "also on it", text) for n, text in enumerate(others)]
    case = Shortage(
        asked, held, share, place.sharers, free + used, free, usage.cached, usage.under_cap
    )
    rows.append(("likely cure", cure(case, MARGIN)))
    if place.forsaken:
        rows.append(("", f"rankmap.bind would have put it on GPU {place.forsaken.number}."))
    return rows, {"device_peak": peak} if told is not None else {}


def _others(look: Occupancy, rest: int, knows_own: bool) -> Iterator[str]:
    holders = sorted((look.holders or {}).items(), key=lambda holder: -holder[1])
    for pid, nbytes in [holder for holder in holders if not is_own(holder[0])][:_MOST_OTHERS]:
        if process := processes.look(pid):
            rank, rest = identity.rank_of(pid), rest - nbytes
            whose = "of this job" if identity.is_of_this_job(pid) else "not of this job"
            whose = whose if rank is None else f"rank {rank}"
            yield f"pid {pid} ({process.name}, {whose}) with {size(nbytes)}"
    if rest >= MARGIN:
        own = "" if knows_own else ", this rank's context among it"
        yield f"{size(rest)} in processes that can't be named here{own}"
