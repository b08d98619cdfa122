"""How much memory this rank may use."""

import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, SupportsIndex

from rankmap import _binding, _machine, _ranks
from rankmap._binding.tenants import Tenants
from rankmap._core.errors import public, whole_number
from rankmap._core.records import MOST_BYTES, Assignment, Frozen, Launch, Pool, Reading
from rankmap._device import Device, assignment_of
from rankmap._machine import pools
from rankmap._machine.machine import Machine
from rankmap._ranks import Comm, job
from rankmap._ranks.signals import collective
from rankmap._ranks.team import Team
from rankmap._rules import launchers, narrowing, policies, sharing
from rankmap._rules.sharing import TIERS, PoolShare, Shares


@public
class Budget(Frozen, Mapping[str, int]):
    """The bytes that this rank may still allocate on "device", "host" and "disk".

    It is a read-only mapping, as `nbytes_avail_mapper` returns it.
    """

    _shares: Shares
    _reduced: tuple[Sequence[int], ...]
    _owner: tuple[Assignment, bool] | None = None  # the rank's GPUs, and whether they're simulated
    # Only in one that was stored, whose pools are gone.
    _explanation = ""
    _devices: Sequence[tuple[Device, int]] = ()

    def __init__(
        self, _shares: Shares, _reduced: tuple[Sequence[int], ...], _owner: tuple[Assignment, bool]
    ) -> None:
        self.__dict__.update(_shares=_shares, _reduced=_reduced, _owner=_owner)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "own": dict(self),
            "reduced": [list(numbers) for numbers in self._reduced],
            "sharers": dict(self.sharers),
            "unified": self.unified,
            "explanation": self.explain(),
            "devices": list(self.devices.items()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_shares" in state:  # from release 0.1.0
            own, sharers, unified, terms, reserve = state["_shares"]
            parts = [PoolShare(Pool(*pool), *figures) for pool, *figures in terms]
            shares = Shares(own, sharers, unified, parts, reserve)
            vars(self).update(_shares=shares, _reduced=state["_reduced"])
        else:
            shares = Shares(state["own"], state["sharers"], state["unified"], [], {})
            reduced, explanation = tuple(state["reduced"]), state["explanation"]
            vars(self).update(_shares=shares, _reduced=reduced, _explanation=explanation)
            vars(self).update(_devices=state.get("devices", ()))

    def __getitem__(self, key: str) -> int:
        return self._shares.nbytes[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shares.nbytes)

    def __len__(self) -> int:
        return len(self._shares.nbytes)

    def _over_ranks(self, which: int) -> Mapping[str, int]:
        return MappingProxyType(dict(zip(self, self._reduced[which], strict=True)))

    @property
    def min(self) -> Mapping[str, int]:
        """The smallest share of any rank in `comm`."""
        return self._over_ranks(0)

    @property
    def max(self) -> Mapping[str, int]:
        """The largest share of any rank in `comm`."""
        return self._over_ranks(1)

    @property
    def sum(self) -> Mapping[str, int]:
        """The shares of all the ranks in `comm`, added up."""
        return self._over_ranks(2)

    @property
    def sharers(self) -> Mapping[str, int]:
        """The number of ranks on the pool that sets each share."""
        return MappingProxyType(self._shares.sharers)

    @property
    def devices(self) -> Mapping[Device, int]:
        """This rank's share of each of its GPUs, with the current one first."""
        if self._owner is None:
            return MappingProxyType(dict(self._devices))
        mine, simulated = self._owner
        devices = (Device(each, simulated) for each in mine.one_by_one())
        return MappingProxyType(dict(zip(devices, self._shares.of_devices, strict=False)))

    @property
    def unified(self) -> bool:
        """Whether device and host are the same bytes, to be spent once."""
        return self._shares.unified

    def explain(self) -> str:
        """Show where the figures came from.

        Returns:
            The arithmetic behind each share, in a few lines.

        Example:
            >>> print(rankmap.nbytes_avail_mapper(comm).explain())
            device: 79.4 GiB (85,228,257,280 bytes)
              GPU 0 (simulated): (80.0 GiB free - an estimated 640.0 MiB for contexts) / 1 rank...
        """
        return self._explanation or sharing.explain(self._shares)

    def __repr__(self) -> str:
        return f"Budget({self._shares.nbytes})"


@collective
def nbytes_avail_mapper(
    comm: Comm = None,
    *,
    device: Device | None = None,
    reserve: Mapping[str, SupportsIndex] | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> Budget:
    """Return this rank's share of its device, its host and its scratch folder. Collective.

    Every rank can allocate its whole share at once. Other processes' claims are taken off.

    Args:
        comm: The ranks that ask together: an mpi4py communicator or a torch process group. Ranks on
            this node that it lacks are assumed to be sharers too. With None no message is sent, and
            `min`, `max` and `sum` cover this rank alone.
        device: The device to ask about. The default is this rank's.
        reserve: Bytes that this rank already plans to use, such as `{"host": 1 << 30}`.
        scratch: The folder that "disk" is about. The default is the temporary one.

    Returns:
        A mapping of "device", "host" and "disk" to bytes, with `min`, `max` and `sum` over the
        ranks.

    Raises:
        MemoryQueryError: Nothing could say how much is free.
        NoDeviceError: The mask hides every GPU by mistake, or the driver is unusable.
        LauncherError: This rank's place on its node is unknown.
        RankFailedError: Another rank failed.

    Example:
        >>> avail = rankmap.nbytes_avail_mapper(comm, reserve={"device": 1 << 30})
        >>> avail.min["device"] >> 30
        78
    """
    team = _ranks.team_of(comm)
    with team.call("nbytes_avail_mapper"):
        machine = _machine.current()
        launch = job.locate(team)
        if device is None:
            mine = _binding.own_assignment(machine, launch)
        else:
            mine = _binding.among_own(machine, launch, assignment_of(device, machine))
        planned, disk = _planned(reserve), machine.disk(_folder(scratch))
        shares = agree_on_shares(team, machine, launch, mine, planned, disk)
        return Budget(shares, _reduce(team, shares, mine.abstains), (mine, machine.simulated))


def _reduce(team: Team, shares: Shares, abstains: bool) -> tuple[Sequence[int], ...]:
    """Ranks that asked for no GPU are left out of "device", unless all did."""
    lows, highs, sums = team.reduce([*shares.nbytes.values(), abstains])
    if lows[-1] == highs[-1]:
        return lows[:-1], highs[:-1], sums[:-1]
    own = shares.nbytes["device"]
    (low,) = team.minimum([MOST_BYTES if abstains else own])
    _, (high,), (total,) = team.reduce([0 if abstains else own])
    return [low, *lows[1:-1]], [high, *highs[1:-1]], [total, *sums[1:-1]]


def agree_on_shares(
    team: Team,
    machine: Machine,
    launch: Launch,
    mine: Assignment,
    reserve: Mapping[str, int] | None = None,
    disk: Reading | None = None,
) -> Shares:
    """Read this rank's pools and divide them with its neighbours. Use inside `team.call`."""
    claims = machine.claims() if mine.gpu else ()
    tenants = Tenants(machine, claims, launch) if claims else None
    if tenants:
        own, skipped, further = tenants.steadily(mine.gpus, lambda: _pools_of(machine, mine))
        own, *further = (
            [tenants.added_to(gpu, pool) for pool in drawn_on]
            for gpu, drawn_on in zip(mine.gpus, [own, *further], strict=True)
        )
    else:
        own, skipped, further = _pools_of(machine, mine)
    if disk:
        own.append(pools.disk_pool(disk))
    local_rank = -1 if launch.local_rank is None else launch.local_rank
    numbers = [local_rank, *sharing.pack(own)]
    for drawn_on in further:
        numbers += sharing.pack(drawn_on)
    rows = team.neighbours(numbers)
    present = [row[0] for row in rows]
    if team.within_world:
        launchers.cross_check(launch, present)
    totals = sharing.tally([row[1:] for row in rows])

    on_gpu, on_node = {}, policies.absent_on_node(launch, present)
    placed = [*present, *tenants.ranks()] if tenants else present
    for each, drawn_on in zip(mine.one_by_one() if on_node else (), [own, *further], strict=False):
        for key, spans in ((pool.key, pool.spans) for pool in drawn_on if pool.scope == "gpu"):
            readers = totals[sharing.fingerprint(key)][2]
            on_gpu[key] = unseen_sharers(machine, launch, each, placed, readers, spans)
    absent = sharing.Absent(on_gpu, on_node, max(launch.job_size, team.size))
    unified = pools.is_unified(mine.gpu)
    shares = sharing.divide_pools(own, totals, absent, unified, reserve or {}, skipped)
    return sharing.with_further(shares, further, totals, absent) if further else shares


def _pools_of(machine: Machine, mine: Assignment) -> tuple[list[Pool], list[str], list[list[Pool]]]:
    """A rank's pools, the limits that couldn't be read, and the pools of its other GPUs."""
    own, skipped = pools.memory_pools(machine, mine.gpu)
    return own, skipped, [pools.further_pools(machine, gpu) for gpu, _ in mine.further]


def unseen_sharers(
    machine: Machine,
    launch: Launch,
    mine: Assignment,
    present: Sequence[int],
    readers: int,
    spans: Sequence[str] = (),
) -> int:
    """How many ranks outside the call may be on this rank's GPU, or on one that `spans` names."""
    before = narrowing.as_before(mine, launch, machine.env.get(narrowing.VARIABLE))
    # A narrowed mask's note names only the rank's own GPUs.
    is_covered = before is mine or set(spans) <= set(before.sharers)
    if is_covered and mine.gpu and launch.local_rank in before.sharers.get(mine.gpu.uuid, ()):
        lists = (before.sharers.get(uuid, ()) for uuid in {mine.gpu.uuid, *spans})
        return sum(len(set(ranks).difference(present)) for ranks in lists)
    position = before.position
    others = [uuid for uuid in spans if mine.gpu and uuid != mine.gpu.uuid]
    places: list[int | None] = [None] * len(others)
    if others and position and len(gpus := machine.visible_gpus().gpus) == position.gpus:
        places = [place for place, gpu in enumerate(gpus) if gpu.uuid in others]
    return policies.absent_on_gpu(position, launch, present, readers, places)


def _planned(reserve: Mapping[str, SupportsIndex] | None) -> dict[str, int]:
    if reserve is None:
        return {}
    if not isinstance(reserve, Mapping):
        raise TypeError(f"reserve is {reserve!r}; it must be a mapping such as {{'device': 1024}}.")
    for key in reserve:
        if key not in TIERS:
            raise ValueError(
                f"reserve has the unknown key {key!r}; the keys are {', '.join(TIERS)}."
            )
    return {key: whole_number(f"reserve[{key!r}]", value, 0) for key, value in reserve.items()}


def _folder(scratch: str | os.PathLike[str] | None) -> str | None:
    if scratch is None:
        return None
    if not isinstance(scratch, str | bytes | os.PathLike):
        raise TypeError(f"scratch is {scratch!r}; it must be the path of a folder.")
    return os.fsdecode(scratch)
