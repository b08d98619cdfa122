"""How much memory this rank may use."""

import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, SupportsIndex

from rankmap import _job, _machine, _mpi
from rankmap._device import Device, choice_of, own_choice
from rankmap._errors import whole_number
from rankmap._probe.machine import Machine
from rankmap._records import Choice, Frozen, Gpu, Launch, Pool, Reading
from rankmap._rules import launchers, policies, shares
from rankmap._rules.shares import CONTEXT, TIERS

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_MAX_HOST_POOLS = 12
# A local rank, then three numbers for each pool: the host's, the GPU, an MPS cap and the disk.
_ROW = 1 + 3 * (_MAX_HOST_POOLS + 3)


class Budget(Frozen, Mapping[str, int]):
    """The bytes that this rank may still allocate on `"device"`, `"host"` and `"disk"`."""

    _shares: shares.Shares
    _reduced: tuple[Sequence[int], ...]

    def __init__(self, _shares: shares.Shares, _reduced: tuple[Sequence[int], ...]) -> None:
        self.__dict__.update(_shares=_shares, _reduced=_reduced)

    def __getitem__(self, key: str) -> int:
        return self._shares.nbytes[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shares.nbytes)

    def __len__(self) -> int:
        return len(self._shares.nbytes)

    def _over_ranks(self, which: int) -> Mapping[str, int]:
        return MappingProxyType(dict(zip(TIERS, self._reduced[which], strict=True)))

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
    def unified(self) -> bool:
        """Whether device and host are the same bytes, to be spent once."""
        return self._shares.unified

    def explain(self) -> str:
        """The arithmetic behind each share."""
        return shares.explain(self._shares)

    def __repr__(self) -> str:
        return f"Budget({self._shares.nbytes})"


def nbytes_avail_mapper(
    comm: "Intracomm | None" = None,
    *,
    device: Device | None = None,
    reserve: Mapping[str, SupportsIndex] | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> Budget:
    """Return this rank's share of its device, its host and its scratch folder. Collective.

    Every rank can allocate its whole share at once. `reserve` takes off what this rank already
    plans to use. Ranks on this node that `comm` lacks are assumed to be sharers too.
    """
    team = _mpi.team_of(comm)
    with team.call("nbytes_avail_mapper"):
        machine = _machine.current()
        launch = _job.locate(team)
        choice = own_choice(machine, launch) if device is None else choice_of(device, machine)
        mine = share_out(team, machine, launch, choice, _planned(reserve), _folder(scratch))
        return Budget(mine, team.reduce(list(mine.nbytes.values())))


def share_out(
    team: _mpi.Team,
    machine: Machine,
    launch: Launch,
    choice: Choice,
    reserve: Mapping[str, int] | None = None,
    scratch: str | None = None,
) -> shares.Shares:
    """Read this rank's pools and divide them with its neighbours. Use inside `team.call`."""
    pools = memory_pools(machine, choice)
    pools.append(disk_pool(machine.disk(scratch)))
    local_rank = -1 if launch.local_rank is None else launch.local_rank
    rows = team.neighbours([local_rank, *shares.pack(pools)], _ROW)
    present = [row[0] for row in rows]
    if team.within_world:
        launchers.cross_check(launch, present)
    totals = shares.tally([row[1:] for row in rows])

    on_gpu, on_node = 0, policies.absent_on_node(launch, present)
    if on_node and choice.gpu:
        readers = totals.get(shares.fingerprint(choice.gpu.uuid), (0, 0, 1))[2]
        on_gpu = absent_on_gpu(machine, launch, choice, present, readers)
    absent = shares.Absent(on_gpu, on_node, max(launch.job_size, team.size))
    return shares.share_out(pools, totals, absent, is_unified(choice), reserve or {})


def absent_on_gpu(
    machine: Machine, launch: Launch, choice: Choice, present: Sequence[int], readers: int
) -> int:
    spread = policies.before_narrowing(choice, launch, machine.env.get(policies.NARROWED)).spread
    return policies.absent_on_gpu(spread, launch, present, readers)


def is_unified(choice: Choice) -> bool:
    return choice.gpu is None or choice.gpu.unified


def memory_pools(machine: Machine, choice: Choice) -> list[Pool]:
    """The device's and the host's pools."""
    pools = []
    gpu, context = choice.gpu, 0
    if gpu:
        # Asked first: a context that opens after this is counted twice, never missed.
        context = 0 if machine.has_context(gpu) else CONTEXT
        if own := machine.memory(gpu):
            source = f"GPU {gpu.physical_index} ({own.source})"
            pools.append(Pool("device", own.key, own.free, context, source, "gpu", True))
        if gpu.kind == "cuda" and (limits := machine.env.get(shares.MPS_LIMIT)):
            pools += _mps_pools(machine, gpu, limits, context)
    host = machine.host()
    if len(host) > _MAX_HOST_POOLS:
        host = sorted(host, key=lambda reading: reading.free)[:_MAX_HOST_POOLS]
    charged = gpu is not None and gpu.unified
    for reading in host:
        overhead = context if charged else 0
        pools.append(
            Pool("host", reading.key, reading.free, overhead, reading.source, "node", charged)
        )
    return pools


def disk_pool(reading: Reading) -> Pool:
    scope = "job" if reading.network else "node"
    return Pool("disk", reading.key, reading.free, 0, reading.source, scope)


def _mps_pools(machine: Machine, gpu: Gpu, limits: str, context: int) -> list[Pool]:
    ordinal = machine.ordinal(gpu)
    limit = None if ordinal is None else shares.mps_limit(limits, gpu, ordinal)
    if limit is None:
        return []
    held = 0
    if not context:
        own = [each.nbytes for each in machine.activity(gpu).holders if each.pid == os.getpid()]
        # NVML may charge a client's memory to the server. All that is in use is then a safe guess.
        reading = machine.memory(gpu)
        held = sum(own) or (reading.used if reading else 0)
    # Most of a context is the server's, so a small cap isn't charged the whole estimate.
    overhead = min(context, limit // 4)
    return [Pool("device", "mps", max(0, limit - held), overhead, shares.MPS_LIMIT, "rank")]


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
