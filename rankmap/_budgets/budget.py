"""How much memory a device has, and how much of it this rank may use."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from rankmap._core.errors import Size, byte_count, folder_path, public
from rankmap._core.records import MOST_BYTES
from rankmap._core.text import size
from rankmap._frameworks import allocators_on
from rankmap._job.signals import collective
from rankmap._job.team import Team
from rankmap._job.teams import Comm
from rankmap._memory.entries import Pool
from rankmap._memory.ledger import Division
from rankmap._memory.shares import TIERS, Shares, explain
from rankmap._placement.device import Device, assignment_of, physical_device
from rankmap._placement.own import among_own, own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import shares_of


@public
@dataclass(frozen=True)
class Memory:
    """A device's memory at one moment, as `memory` returns it.

    Attributes:
        total: The bytes that it has.
        free: The bytes that no process holds and that the driver can hand out.
        used: The bytes that processes hold. The driver may keep some that are neither.
        cached: The bytes that this process's frameworks hold unused. They are not part of `free`.
        source: Where the figures came from.
    """

    total: int
    free: int
    used: int
    cached: int
    source: str

    def __str__(self) -> str:
        return f"{size(self.free)} free of {size(self.total)} ({self.source})"


def memory(device: Device | None = None) -> Memory:
    """Return the memory of a device, without opening a context or sending a message.

    For the CPU and for a unified GPU it is the host's. Where a cgroup or another limit leaves less
    free, the figures are that limit's.

    Args:
        device: The device to ask about. The default is this rank's.

    Returns:
        Its total, free, used and cached bytes. None of them is ever None.

    Raises:
        MemoryQueryError: Nothing could say how much is free.
        NoDeviceError: The mask hides every GPU by mistake, or the driver is unusable.
        LauncherError: This rank's place on its node is unknown.

    Example:
        >>> print(rankmap.memory())
        80.0 GiB free of 80.0 GiB (simulated)
    """
    machine = PROCESS.state().machine
    gpu = assignment_of(physical_device() if device is None else device, machine).gpu
    reading = machine.tightest_memory(gpu)
    cached = sum(each.cached(ordinal) for each, ordinal in allocators_on(machine, gpu))
    return Memory(reading.total, reading.free, reading.used, cached, reading.source)


@public
@dataclass(frozen=True, repr=False, eq=False)
class Budget(Mapping[str, int]):
    """The bytes that this rank may still allocate on "device", "host" and "disk".

    It is a read-only mapping, as `nbytes_avail_mapper` returns it.
    """

    _own: dict[str, int]
    _reduced: list[list[int]]  # the minima, the maxima and the sums, in the order of `_own`
    _sharers: dict[str, int]
    _unified: bool
    _explanation: str
    _devices: list[tuple[Device, int]]

    def __getstate__(self) -> dict[str, Any]:
        return {name.removeprefix("_"): value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_shares" in state:
            state = _from_private_names(state)
        vars(self).update({f"_{name}": value for name, value in {"devices": [], **state}.items()})

    def __getitem__(self, key: str) -> int:
        return self._own[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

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
        """The number of processes that divide the pool that sets each share."""
        return MappingProxyType(self._sharers)

    @property
    def devices(self) -> Mapping[Device, int]:
        """This rank's share of each of its GPUs, with the current one first."""
        return MappingProxyType(dict(self._devices))

    @property
    def unified(self) -> bool:
        """Whether device and host are the same bytes, to be spent once."""
        return self._unified

    def explain(self) -> str:
        """Show where the figures came from.

        Returns:
            The arithmetic behind each share, in a few lines.

        Example:
            >>> print(rankmap.nbytes_avail_mapper(comm).explain())
            device: 79.4 GiB (85,228,257,280 bytes)
              GPU 0 (simulated): (80.0 GiB free - an estimated 640.0 MiB for contexts) / 1 rank...
        """
        return self._explanation

    def __repr__(self) -> str:
        return f"Budget({self._own})"


def _from_private_names(state: dict[str, Any]) -> dict[str, Any]:
    """Today's state, from release 0.1.0's. That held the working in place of the explanation."""
    own, sharers, unified, terms, reserve = state["_shares"]
    divisions = []
    for old_pool, free, overhead, ranks, assumed, share in terms:
        tier, key, _, _, source, scope, is_rounded = old_pool
        pool = Pool(key, tier, "gpu", scope, free, free)
        divisions.append(
            Division(pool, source, free, overhead, ranks, assumed, share, is_rounded, ranks)
        )
    explanation = explain(Shares(own, sharers, unified, divisions, reserve))
    figures = {"own": own, "reduced": list(map(list, state["_reduced"])), "sharers": sharers}
    return {**figures, "unified": unified, "explanation": explanation}


@collective
def nbytes_avail_mapper(
    comm: Comm = None,
    *,
    device: Device | None = None,
    reserve: Mapping[str, Size] | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> Budget:
    """Return this rank's share of its device, its host and its scratch folder. Collective.

    Every rank can allocate its whole share at once, whenever it asked. The imported frameworks
    first give back what they hold unused. Other processes' claims are taken off, and no share is
    above a cap that is in force.

    Args:
        comm: The ranks that ask together: an mpi4py communicator or a torch process group. The
            job's other processes on this node keep their parts. With None no message is sent, and
            `min`, `max` and `sum` cover this rank alone.
        device: The device to ask about. The default is this rank's.
        reserve: What this rank already plans to use, such as `{"host": "1GiB"}`.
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
    team = PROCESS.teams.of(comm)
    with team.call("nbytes_avail_mapper"):
        state = PROCESS.state()
        machine, caller = state.machine, state.caller(team)
        if device is None:
            mine = own_assignment(state, caller.launch)
        else:
            mine = among_own(state, caller.launch, assignment_of(device, machine))
        planned, disk = _planned(reserve), machine.disk(folder_path("scratch", scratch))
        shares = shares_of(caller, mine, planned, disk)
        devices = (Device(each, machine.simulated) for each in mine.one_by_one())
        return Budget(
            shares.nbytes,
            _reduce(team, shares, mine.abstains),
            shares.sharers,
            shares.unified,
            explain(shares),
            list(zip(devices, shares.of_devices, strict=False)),
        )


def _reduce(team: Team, shares: Shares, abstains: bool) -> list[list[int]]:
    """Ranks that asked for no GPU are left out of "device", unless all did."""
    (*lows, all_abstain), (*highs, some_abstain), (*sums, _) = team.reduce(
        [*shares.nbytes.values(), abstains]
    )
    if some_abstain and not all_abstain:
        own = shares.nbytes["device"]
        (lows[0],) = team.minimum([MOST_BYTES if abstains else own])
        _, (highs[0],), (sums[0],) = team.reduce([0 if abstains else own])
    return [lows, highs, sums]


def _planned(reserve: Mapping[str, Size] | None) -> dict[str, int]:
    if reserve is None:
        return {}
    if not isinstance(reserve, Mapping):
        raise TypeError(f"reserve is {reserve!r}; it must be a mapping such as {{'device': 1024}}.")
    for key in reserve:
        if key not in TIERS:
            raise ValueError(
                f"reserve has the unknown key {key!r}; the keys are {', '.join(TIERS)}."
            )
    return {key: byte_count(f"reserve[{key!r}]", value) for key, value in reserve.items()}
