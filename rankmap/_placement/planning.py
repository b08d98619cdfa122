"""Getting this rank its part of the node's plan: gather the requests, plan, and claim or wait."""

import logging
import math
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from rankmap._core.errors import DoesNotFitError, MemoryQueryError
from rankmap._core.records import MARGIN, Assignment, Gpu, Launch
from rankmap._core.text import count, host_name, plain, size
from rankmap._job import launcher_table
from rankmap._job.launcher_table import SRUN
from rankmap._job.signals import let_through
from rankmap._memory.caller import Caller
from rankmap._memory.claiming import choose_and_claim
from rankmap._memory.claims import who
from rankmap._memory.entries import Seat
from rankmap._memory.ledger import Ledger
from rankmap._memory.reading import give_back_caches, read_ledger
from rankmap._node.machine import Machine
from rankmap._node.slurm import gives_each_task_gpus
from rankmap._placement import freest
from rankmap._placement.device import insist_on_gpu
from rankmap._placement.own import from_the_launcher
from rankmap._placement.plan import POLICIES, plan_node
from rankmap._placement.process import PROCESS
from rankmap._placement.requests import NodeRequests, Request

_POLL_SECONDS = 0.5
# The seconds that ranks with no comm wait for one that may never make the call. Before their first
# call they may be far apart, since they import at different speeds.
_FIRST_MEETING, _LATER_MEETING = 15, 3
_MOST_GPUS, _MOST_HOLDERS = 16, 4  # that a refusal lists


class Claiming(NamedTuple):
    """How a call claims the room that it needs."""

    kind: str
    undo: ExitStack  # closing it withdraws the claim
    wait: float


def own_part(
    caller: Caller,
    policy: str,
    wanted: Request,
    claiming: Claiming | None = None,
    require_gpu: bool = False,
) -> Assignment:
    """Collective. `wanted` has what the rank asks for, and ranks may differ in all of that.

    With no `claiming`, it only looks whether there is room.
    """
    has_a_choice = wanted.gpus and not wanted.fixed
    if has_a_choice and (chosen := from_the_launcher(caller.machine, caller.launch, wanted.gpus)):
        wanted = wanted._replace(fixed=chosen, gpus=len(chosen.gpus) or 1)
    requests, any_needs_room = _gather(caller, policy, wanted)
    own = requests[0]
    candidates: Sequence[Gpu | None] = own.visible.gpus
    if not chooses_by_room(policy, own):
        mine = plan_node(policy, caller.launch, requests)[own.local_rank]
        if require_gpu and not mine.abstains:
            insist_on_gpu(mine)
        # On the CPU, the need is checked against the host.
        candidates = [] if own.need is None or mine.abstains else mine.gpus or [None]
    if any_needs_room:  # so it is wherever a rank chooses by room
        give_back_caches(caller, candidates)
        if claiming and claiming.wait and _has_ranks_to_meet(caller):
            fixed = None if chooses_by_room(policy, own) else mine
            mine = _secure_together(caller, own._replace(fixed=fixed), candidates, claiming)
        else:
            mine = _Search(caller, policy, requests, candidates).secure(claiming)
    # The ranks of another comm may well want another number of GPUs than was imagined.
    lacks_ranks = caller.team.has_comm and len(requests) < caller.launch.local_size
    return mine._replace(sharers={}) if lacks_ranks and own.gpus != 1 else mine


def _has_ranks_to_meet(caller: Caller) -> bool:
    """Whether this is one of several ranks that would otherwise each claim and wait alone."""
    if caller.team.has_comm or caller.machine.simulated or caller.launch.local_size == 1:
        return False
    relatives = caller.relatives
    return relatives.number >= 0 and not (relatives.is_worker or relatives.are_pooled)


def _secure_together(
    caller: Caller, own: Request, candidates: Sequence[Gpu | None], claiming: Claiming
) -> Assignment:
    """Claim along with the node's other ranks, or two jobs could each get a part and both wait.

    Each rank's own policy has made its request `fixed`, unless that is "freest".
    """
    from rankmap._job import node_team

    claims, job, start = caller.claims, caller.relatives.key, time.monotonic()
    is_first_call = claims.own_record(job) is None

    def are_all_here(numbers: Collection[int]) -> bool:
        """A rank that has gone past this call won't come, and shows by what it has left."""
        past = {each.local_rank for each in claims.records(job) if is_first_call or each.has_ended}
        return past.union(numbers) >= set(range(caller.launch.local_size))

    seconds = min(claiming.wait, _FIRST_MEETING if is_first_call else _LATER_MEETING)
    with node_team.meet(job, own.local_rank, are_all_here, seconds) as team:
        own = own._replace(rank=team.rank)
        others = [each for each in team.neighbours(own) if each.rank != team.rank]
        search = _Search(caller._replace(team=team), "freest", [own, *others], candidates)
        mine = search.secure(claiming, start)
    return own.fixed or mine


def chooses_by_room(policy: str, request: Request) -> bool:
    return POLICIES[policy].reads_ledger and freest.has_a_choice(request)


def _gather(caller: Caller, policy: str, own: Request) -> tuple[list[Request], bool]:
    """The requests that the plan needs, with this rank's first; and whether any needs the ledger.

    It reads and sends as little as the policy allows.
    """
    team, launch, machine, rule = caller.team, caller.launch, caller.machine, POLICIES[policy]
    own = own._replace(rank=team.rank, local_rank=launch.local_rank or 0)
    may_choose = rule.reads_ledger and not own.fixed
    any_pins, any_differs, any_wants_several, any_needs_room = team.on_any_rank(
        own.wants_cores, own.gpus != 1, own.gpus not in (0, 1), may_choose or own.need is not None
    )
    reads_cores = any_pins or rule.reads_cores
    compares = reads_cores or any_differs or any_needs_room or rule.reads_topology
    # Where the masks don't matter, it is no fault if they are wrong.
    if own.fixed:
        masks_matter = bool(own.fixed.gpu) and (reads_cores or any_differs or rule.reads_topology)
    else:
        masks_matter = own.gpus != 0
    if masks_matter:
        own = own._replace(visible=machine.visible_gpus().for_policies())
    if reads_cores:
        own = with_cores(machine, own)
    if rule.reads_topology or any_wants_several:
        own = with_topology(machine, own, launch)
    if not compares:
        return [own], False
    # Every rank reads the cores and the ports for itself.
    brief = own._replace(topology=own.topology._replace(cores=(), ports=()))
    others = [each for each in team.neighbours(brief) if each.rank != team.rank]
    return [own, *others], any_needs_room


def with_cores(machine: Machine, request: Request) -> Request:
    """Add this process's cores and those near each GPU, which take longer to read."""
    near = {gpu.uuid: machine.status(gpu).cpus for gpu in request.visible.gpus}
    return request._replace(near=near, cores=machine.cores())


def with_topology(machine: Machine, request: Request, launch: Launch | None) -> Request:
    """Add how the node is wired. With no `launch`, the ranks are only imagined."""
    visible = request.visible.gpus
    topology = machine.topology(machine.node().gpus if visible else (), launch)
    if request.gpus not in (0, 1) and len(visible) > 1:
        topology = topology._replace(links=machine.links())
    has_neighbours = launch is not None and launch.local_size > 1
    # Ranks that another launcher started inside one of srun's tasks all see that task's GPUs.
    are_tasks = launch is not None and launch.source == SRUN.local_rank
    if has_neighbours and are_tasks and visible and gives_each_task_gpus(os.environ, len(visible)):
        topology = topology._replace(unlisted=machine.unlisted(topology.sites.values()))
        request = request._replace(has_own_gpus=True)
    return request._replace(topology=topology)


class _Outcome(NamedTuple):
    """Of one look at the ledger."""

    ledger: Ledger
    mine: Assignment | None  # None if this rank found no room
    first_short: int | None  # the lowest rank of the call that found none


class _Search:
    """For room among some GPUs, on all ranks of a call together."""

    def __init__(
        self,
        caller: Caller,
        policy: str,
        requests: Sequence[Request],
        candidates: Sequence[Gpu | None],
    ) -> None:
        self._caller, self._policy, self._requests = caller, policy, requests
        self._own, self._candidates = requests[0], candidates
        self._chooses = chooses_by_room(policy, self._own)

    def secure(self, claiming: Claiming | None, start: float | None = None) -> Assignment:
        """`start` is when the wait began, if that wasn't just now."""
        wait = claiming.wait if claiming else 0
        team, deadline = self._caller.team, (start or time.monotonic()) + wait
        outcome = self._claim(claiming)
        with ExitStack() as stack:
            notice = Notice(stack)
            while outcome.first_short is not None:
                shortage = None if outcome.mine else self._shortage(outcome.ledger)
                is_over = bool(shortage and (shortage.is_hopeless or time.monotonic() >= deadline))
                refusal = shortage.refusal(wait) if shortage and is_over else ""
                if refusal := team.first_complaint(refusal):
                    raise DoesNotFitError(refusal)
                if shortage and outcome.first_short == team.rank:
                    notice.show(shortage.awaited(), deadline - time.monotonic())
                with let_through():
                    time.sleep(_POLL_SECONDS)
                # While it waits it only looks, so it holds nothing that another job could wait for.
                outcome, _ = self._look()
                if outcome.first_short is None:
                    outcome = self._claim(claiming)
        assert outcome.mine
        return outcome.mine

    def _claim(self, claiming: Claiming | None) -> _Outcome:
        if claiming is None:
            return self._look()[0]
        is_open = not self._own.need
        return choose_and_claim(self._caller, self._look, claiming.kind, is_open, claiming.undo)

    def _look(self) -> tuple[_Outcome, Mapping[str, int]]:
        """Collective. If every rank has room, it also gives the levels for this one to claim."""
        team = self._caller.team
        ledger = read_ledger(self._caller, self._candidates, skips_unreadable=self._chooses)
        mine = self._plan(ledger).get(self._own.local_rank)
        outcome = _Outcome(ledger, mine, team.first_rank(mine is None))
        if mine is None or outcome.first_short is not None:
            return outcome, {}
        seats = (seat for seat in ledger.seats[team.rank] if seat.gpu in mine.gpus)
        need = freest.need_of(self._own)
        return outcome, {seat.gpu.uuid: seat.holding + need for seat in seats if seat.gpu}

    def _plan(self, ledger: Ledger) -> dict[int, Assignment]:
        return plan_node(self._policy, self._caller.launch, self._requests, ledger)

    def _shortage(self, ledger: Ledger) -> "Shortage":
        at_best = self._plan(ledger.emptied())
        is_hopeless = any(each.local_rank not in at_best for each in self._requests)
        gpus = len(self._candidates)
        if self._chooses:
            node = NodeRequests(self._caller.launch, self._requests, ledger)
            gpus = freest.gpus_for_each(node)[self._own.local_rank]
        return Shortage(self._caller, ledger, self._own.need, gpus, is_hopeless)


class Shortage(NamedTuple):
    """A rank has found no room for `need` on `gpus` of its seats in the ledger."""

    caller: Caller
    ledger: Ledger
    need: int | None
    gpus: int
    is_hopeless: bool  # it wouldn't fit even if the node had no other process

    def awaited(self) -> str:
        most = max(map(self._room, self.ledger.seats[self.caller.team.rank]))
        return f"{self._wanted()}; the most room is {size(most)}"

    def refusal(self, wait: float) -> str:
        head = f"Can't get {self._wanted()}"
        if wait and not self.is_hopeless:
            head += f" within {wait:g} s"
        if neighbours := sum(map(bool, self.ledger.seats.values())) - 1:
            head += f", beside {count(neighbours, 'other rank')}"
        cure = "Pass a longer wait, lower the need, or end what holds the memory."
        if self.is_hopeless:
            cure = "No wait would help: lower the need, or use more or larger GPUs."
        lines = map(self._about, self.ledger.seats[self.caller.team.rank][:_MOST_GPUS])
        return "\n".join([f"{head}.", *sorted(map(plain, lines)), cure])

    def _wanted(self) -> str:
        what = size(self.need) if self.need else "room for a context"
        if self.gpus > 1:
            what += f" on each of {self.gpus} GPUs"
        if self.caller.team.has_comm:
            return f"{what} for rank {self.caller.team.rank} on {host_name()}"
        return f"{what} for {host_name()}"

    def _room(self, seat: Seat) -> int:
        return max(0, self.ledger.claimable(seat))

    def _about(self, seat: Seat) -> str:
        room = f"has room for {size(self._room(seat))} of {size(self.ledger.capacity(seat))}"
        if seat.gpu is None:
            return f"  The host, which is this rank's device, {room}."
        facts = [seat.obstacle] if seat.obstacle else []
        limit = self.ledger.tightest(seat) if seat.draws else None
        if limit and self.ledger.pools[limit.pool].kind != "gpu":
            facts.append(f"{limit.label} limits it")
        facts += self._holders(seat.gpu)
        if causes := "; ".join([*facts, *self.ledger.other_claimants(seat)[:_MOST_HOLDERS]]):
            room += f": {causes}"
        return f"  GPU {seat.gpu.number} {room}."

    def _holders(self, gpu: Gpu) -> Iterator[str]:
        with suppress(MemoryQueryError):
            look = self.caller.machine.occupancy(gpu)
            largest = look.largest_first()[:_MOST_HOLDERS]
            yield from (f"{who(pid)} holds {size(nbytes)}" for pid, nbytes in largest)
            if look.reading and (rest := look.reading.used - sum(n for _, n in largest)) >= MARGIN:
                yield f"{'other' if largest else 'unlisted'} processes hold {size(rest)}"


class Notice:
    """A line that is kept up to date on a terminal, and logged once anywhere else."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._has_shown = stack, False

    def show(self, awaited: str, left: float) -> None:
        limit = "" if math.isinf(left) else f" up to {left:.0f} s"
        text = plain(f"rankmap: waiting{limit} for {awaited}")
        # Open MPI gives a rank a terminal even when its own output goes to a log.
        if (
            sys.stderr
            and sys.stderr.isatty()
            and not launcher_table.present(PROCESS.job.variables())
        ):
            if not self._has_shown:
                self._stack.callback(_redraw, "")
            _redraw(text)
        elif not self._has_shown:
            logging.getLogger("rankmap").warning(text)
        self._has_shown = True


def _redraw(text: str) -> None:
    with suppress(OSError, ValueError):
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 200
        sys.stderr.write(f"\r{text[: width - 1]}\x1b[K")
        sys.stderr.flush()
