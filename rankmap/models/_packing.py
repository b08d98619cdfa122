"""Which GPUs a model's layers go on, for one rank and for a node's ranks together."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, TypeVar

from rankmap._core.records import PAGE
from rankmap._memory.entries import Seat, whole_pages
from rankmap._memory.ledger import Ledger

_Home = TypeVar("_Home")


class Load(NamedTuple):
    """One rank's model."""

    layers: tuple[int, ...]
    overhead: float
    working: int = 0  # on each GPU that it uses, besides the layers
    resident: Mapping[str, int] = {}  # by UUID, the bytes of it that are on a GPU already
    homes: tuple[str, ...] = ()  # each layer's GPU, if all are on one already
    besides: Mapping[str, int] = {}  # by UUID, what a GPU has been found to need on top

    @property
    def need(self) -> int:
        return math.ceil(sum(self.layers) * self.overhead)

    def room_for(self, uuid: str, nbytes: int) -> int:
        """What a GPU needs for so many bytes of its layers."""
        return math.ceil(nbytes * self.overhead) + self.working + self.besides.get(uuid, 0)

    def more_on(self, uuid: str, nbytes: int) -> int:
        """The same, less what the model holds there."""
        return max(0, self.room_for(uuid, nbytes) - self.resident.get(uuid, 0))


class Fit(NamedTuple):
    """A GPU's UUID for each layer, or None if they don't fit, and the rank's room on each GPU."""

    homes: list[str] | None
    rooms: dict[str, int]


def allot(loads: Mapping[int, Load], ledger: Ledger) -> dict[int, Fit]:
    """Give a node's ranks GPUs of their own if that fits every model, and shares otherwise.

    Each rank chooses among its seats in the ledger, and of equally free ones takes the first. An
    integrated GPU is used only where the cards can't hold the models. A rank keeps to its own claim
    and part, unless the models fit only if the ranks divide theirs anew.
    """
    fits = _allot(loads, ledger)
    if not _all_fit(fits) and _all_fit(pooled := _allot(loads, ledger.pooling_claims())):
        return pooled
    return fits


def _all_fit(fits: Mapping[int, Fit]) -> bool:
    return all(fit.homes is not None for fit in fits.values())


def _allot(loads: Mapping[int, Load], ledger: Ledger) -> dict[int, Fit]:
    usable = {
        rank: {seat.gpu: seat for seat in ledger.seats[rank] if seat.gpu and not seat.obstacle}
        for rank in loads
    }
    on_cards = {
        rank: {gpu: seat for gpu, seat in seats.items() if not gpu.integrated} or seats
        for rank, seats in usable.items()
    }
    for seats, may_share in product((on_cards, usable), (False, True)):
        by_uuid = {rank: {gpu.uuid: own[gpu] for gpu in own} for rank, own in seats.items()}
        fits = _in_turn(loads, by_uuid, ledger, may_share)
        if _all_fit(fits):
            break
    return fits


def _in_turn(
    loads: Mapping[int, Load],
    seats: Mapping[int, Mapping[str, Seat]],
    ledger: Ledger,
    may_share: bool,
) -> dict[int, Fit]:
    """Models that are on GPUs go first, then the ranks with least choice, then the largest."""

    def turn(rank: int) -> tuple[bool, int, int, int]:
        return not loads[rank].homes, len(seats[rank]), -loads[rank].need, rank

    fits: dict[int, Fit] = {}
    taken: dict[int, dict[str, Seat]] = {}
    for rank in sorted(loads, key=turn):
        load, in_use = loads[rank], {uuid for own in taken.values() for uuid in own}
        offered = {
            uuid: seat
            for uuid, seat in seats[rank].items()
            if uuid not in in_use or (may_share and not seat.is_exclusive)
        }
        rooms_in = partial(_rooms, ledger, offered, load.resident)
        homes = _as_it_lies(load, list(offered), rooms_in) or fewest(load, list(offered), rooms_in)
        alone = {uuid: rooms_in([uuid])[0] for uuid in offered}
        fits[rank] = Fit(homes, dict.fromkeys(seats[rank], 0) | alone)
        if homes is not None:
            planned = load_of(load.layers, homes)
            free = ledger.rooms([offered[uuid] for uuid in planned])
            taken[rank] = {
                uuid: offered[uuid].promising(
                    min(room, _up_to_a_page(load.more_on(uuid, planned[uuid])))
                )
                for uuid, room in zip(planned, free, strict=True)
            }
            ledger = ledger.taken(taken[rank].values())
    # A rank's room is its share, with what no rank has planned divided among a GPU's users.
    for rank, own in taken.items():
        rooms = {uuid: ledger.share(seat) for uuid, seat in own.items()}
        still_fits = all(rooms[uuid] >= seat.promised for uuid, seat in own.items())
        rooms = {uuid: room + loads[rank].resident.get(uuid, 0) for uuid, room in rooms.items()}
        fits[rank] = Fit(fits[rank].homes if still_fits else None, rooms)
    return fits


def _rooms(
    ledger: Ledger, seats: Mapping[str, Seat], resident: Mapping[str, int], uuids: Sequence[str]
) -> list[int]:
    free = ledger.rooms([seats[uuid] for uuid in uuids])
    return [room + resident.get(uuid, 0) for uuid, room in zip(uuids, free, strict=True)]


def _as_it_lies(
    load: Load, gpus: Sequence[str], rooms_in: Callable[[Sequence[str]], list[int]]
) -> list[str] | None:
    """Each layer's present GPU, if the model has room to stay, however free the others are."""
    if not load.homes or not set(load.homes) <= set(gpus):
        return None
    planned = load_of(load.layers, load.homes)
    rooms = zip(planned, rooms_in(list(planned)), strict=True)
    has_room = all(load.room_for(uuid, planned[uuid]) <= room for uuid, room in rooms)
    return list(load.homes) if has_room else None


def _up_to_a_page(nbytes: int) -> int:
    return whole_pages(nbytes + PAGE - 1)


def fewest(
    load: Load, gpus: Sequence[str], rooms_in: Callable[[Sequence[str]], list[int]]
) -> list[str] | None:
    """Each layer's GPU, on the fewest GPUs that hold the model with its overhead, freest first.

    `rooms_in` gives the room on each of some GPUs if all are used, since they may share memory.
    """

    def for_layers(uuids: Sequence[str]) -> list[int]:
        rooms = zip(uuids, rooms_in(uuids), strict=True)
        return [max(0, room - load.room_for(uuid, 0)) for uuid, room in rooms]

    alone = {uuid: rooms_in([uuid])[0] for uuid in gpus}
    if sum(alone.values()) < load.need:
        return None
    chosen: list[str] = []
    total = 0
    for uuid in sorted(alone, key=lambda uuid: -alone[uuid]):
        rooms = for_layers([*chosen, uuid])
        if sum(rooms) <= total or not all(rooms):
            continue  # it adds no memory to the earlier ones
        chosen, total = [*chosen, uuid], sum(rooms)
        if total < load.need:
            continue
        for pack in (_in_order, _largest_first):
            places = pack(load.layers, rooms)
            if places and sum(rooms[place] for place in set(places)) >= load.need:
                return [chosen[place] for place in places]
    return None


def load_of(layers: Sequence[int], homes: Sequence[_Home]) -> dict[_Home, int]:
    loads = dict.fromkeys(homes, 0)
    for layer, home in zip(layers, homes, strict=True):
        loads[home] += layer
    return loads


def _in_order(layers: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """Give each GPU one run of layers, so that the fullest GPU is as empty as it can be."""
    if _first_layers(layers, rooms)[0]:
        return None
    low, high = 0.0, 1.0
    for _ in range(20):
        fill = (low + high) / 2
        too_tight = _first_layers(layers, [room * fill for room in rooms])[0]
        low, high = (fill, high) if too_tight else (low, fill)
    caps = [room * high for room in rooms]
    firsts = _first_layers(layers, caps)
    places: list[int] = []
    for gpu, cap in enumerate(caps):
        fair = sum(layers[len(places) :]) * rooms[gpu] / sum(rooms[gpu:])
        load = 0
        for layer in layers[len(places) :]:
            must = len(places) < firsts[gpu + 1]
            if not must and (load + layer > cap or (load and load + layer / 2 > fair)):
                break
            load += layer
            places.append(gpu)
    return places


def _first_layers(layers: Sequence[int], caps: Sequence[float]) -> list[int]:
    """For each GPU, the earliest layer from which it and the later GPUs can hold the rest."""
    firsts = [len(layers)]
    for cap in reversed(caps):
        first, load = firsts[0], 0
        while first and load + layers[first - 1] <= cap:
            first -= 1
            load += layers[first]
        firsts.insert(0, first)
    return firsts


def _largest_first(layers: Sequence[int], rooms: Sequence[int]) -> list[int] | None:
    """For when runs don't fit, as where a late layer needs the freest GPU."""
    places, loads = [0] * len(layers), [0] * len(rooms)
    for index in sorted(range(len(layers)), key=lambda index: -layers[index]):
        fill, gpu = min(((loads[n] + layers[index]) / room, n) for n, room in enumerate(rooms))
        if fill > 1:
            return None
        places[index] = gpu
        loads[gpu] += layers[index]
    return places
