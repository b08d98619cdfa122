"""Collecting what `check` reports: from a running job, or for one that is only imagined."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rankmap import _budget, _frameworks, _job, _memory, _mpi
from rankmap._bind import bind, place
from rankmap._device import insist_on_gpu
from rankmap._errors import LauncherError, MemoryQueryError, RankFailedError, RankmapError
from rankmap._probe import cpus
from rankmap._probe.machine import Machine
from rankmap._records import Choice, Launch, View
from rankmap._rules import masks, policies, shares
from rankmap._rules.findings import Survey
from rankmap._text import host_name, size

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_Errors = list[tuple[str, str]]
_NO_VIEW = View((), "")
_NO_CHOICE = Choice(None, 0, "")
_NO_LAUNCH = Launch(None, 1, False, 1, "")


def as_finding(error: RankmapError) -> tuple[str, str]:
    code = {LauncherError: "launcher-mismatch", MemoryQueryError: "no-memory"}.get(type(error))
    return code or "no-device", str(error).replace("\n", " ")


@contextmanager
def _noting(errors: _Errors) -> Iterator[None]:
    try:
        yield
    except RankFailedError:
        pass  # the rank at fault reports it
    except RankmapError as error:
        errors.append(as_finding(error))


def this_rank(team: _mpi.Team, machine: Machine, policy: str, require_gpu: bool) -> Survey:
    """Collective. A rank with a fault takes part as one on the CPU, so the others get answers."""
    errors: _Errors = []
    launch, view, choice = _NO_LAUNCH, _NO_VIEW, _NO_CHOICE
    with team.call("check"):
        leader = team.neighbour_objects(team.rank)[0]
    with _noting(errors):
        launch = _job.locate(team)
        view = machine.view()
    with _noting(errors), team.call("check"):
        placed = place(team, machine, launch, view, policy)
        choice = _NO_CHOICE if errors else placed
    survey = Survey(team.rank, host_name(), leader, launch.local_rank, os.getpid())
    if choice is not _NO_CHOICE:
        survey = _describe(survey, machine, view, choice, require_gpu, errors)
    with _noting(errors), team.call("check"):
        mine = _budget.share_out(team, machine, launch, choice if survey.memory else _NO_CHOICE)
        survey = survey._replace(shares=mine if survey.memory else None)
    return survey._replace(cpus=cpus.pinned(), errors=tuple(errors))


def _describe(
    survey: Survey, machine: Machine, view: View, choice: Choice, require_gpu: bool, errors: _Errors
) -> Survey:
    survey = survey._replace(choice=choice, ignored=view.ignored)
    with _noting(errors):
        if require_gpu:
            insist_on_gpu(choice)
    with _noting(errors):
        survey = survey._replace(memory=_memory.read(machine, choice.gpu))
    if choice.gpu:
        node, activity = machine.node(), machine.activity(choice.gpu)
        survey = survey._replace(machine=node, activity=activity, mps=machine.uses_mps())
        if choice.gpu.kind == "cuda" and not masks.has_slices(node):
            with _noting([]):  # a mask of UUIDs works even where the driver won't give the order
                order = machine.order(machine.env)
                survey = survey._replace(order=tuple(gpu.physical_index for gpu in order))
    return survey


def allocate(comm: "Intracomm | None", survey: Survey, policy: str) -> Survey:
    """Collective. Bind, then hold the whole device share while the other ranks hold theirs."""
    errors: _Errors = []
    team = _mpi.team_of(comm)
    with _noting(errors):
        with team.call("check --allocate"):
            if survey.choice and survey.choice.gpu:
                _import_framework()
        device = bind(comm, policy=policy)
        share = _budget.nbytes_avail_mapper(comm)["device"]
        held = []
        with team.call("check --allocate"):  # no rank leaves this block before all have allocated
            if device.kind != "cpu":
                framework = _frameworks.imported()[0]
                try:
                    held.append(framework.allocate(device.ordinal, share))
                except (RuntimeError, MemoryError) as error:
                    raise MemoryQueryError(
                        f"{framework.name} could not allocate the share of {size(share)}: {error}\n"
                        "Look for other processes on the GPU, or keep some back with reserve=."
                    ) from None
    return survey._replace(errors=(*survey.errors, *errors))


def _import_framework() -> None:
    name = next((name for name in ("torch", "cupy") if find_spec(name)), None)
    try:
        import_module(name or "torch")
    except (ImportError, OSError) as error:
        raise RankmapError(
            f"--allocate needs torch or cupy ({error}).\nInstall rankmap's torch or cupy extra."
        ) from None


def preview(
    machine: Machine, ranks: int, nodes: int, policy: str, require_gpu: bool
) -> list[Survey]:
    """A job of like nodes, filled in rank order. Nodes with as many ranks are worked out once."""
    fewest, larger = divmod(ranks, nodes)
    sizes = [fewest + (node < larger) for node in range(nodes)]
    worked = {n: _preview_node(machine, n, ranks, policy, require_gpu) for n in set(sizes)}
    surveys: list[Survey] = []
    for node, local_size in enumerate(sizes):
        host = f"node{node}"
        for survey in worked[local_size]:
            surveys.append(Survey(len(surveys), host, node, *survey[3:]))
    return surveys


def _preview_node(
    machine: Machine, local_size: int, job_size: int, policy: str, require_gpu: bool
) -> list[Survey]:
    errors: _Errors = []
    view = _NO_VIEW
    with _noting(errors):
        view = machine.view()
    if errors:
        return [Survey(0, "", 0, rank, errors=tuple(errors)) for rank in range(local_size)]

    # Imagined ranks have no cores, so the nearest policy comes to the cyclic one.
    rule = "block" if policy == "block" else "cyclic"
    choices = [
        policies.choose(view, Launch(rank, local_size, True, job_size, "preview"), rule)
        for rank in range(local_size)
    ]
    disk = _budget.disk_pool(machine.disk(None))
    surveys, pools = {}, {}
    by_gpu = {choice.gpu: choice for choice in choices}
    for choice in by_gpu.values():
        errors = []
        survey = _describe(Survey(0, "", 0, 0), machine, view, choice, require_gpu, errors)
        surveys[choice.gpu] = survey._replace(errors=tuple(errors))
        with _noting(errors):
            pools[choice.gpu] = [*_budget.memory_pools(machine, choice), disk]
    totals = shares.tally(shares.pack(pools.get(choice.gpu, ())) for choice in choices)
    for gpu, own in pools.items():
        unified = _budget.is_unified(by_gpu[gpu])
        mine = shares.share_out(own, totals, shares.Absent(0, 0, job_size), unified, {})
        surveys[gpu] = surveys[gpu]._replace(shares=mine)
    return [
        surveys[choice.gpu]._replace(local_rank=rank, choice=choice)
        for rank, choice in enumerate(choices)
    ]
