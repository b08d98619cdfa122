"""Which GPUs a model's layers go on, for one rank and for a node's ranks together."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, TypeVar

from rankmap._rules.sharing import PAGE

_Home = TypeVar("_Home")


class GpuRoom(NamedTuple):
    """A GPU as one rank sees it."""

    uuid: str
    free: int
    context: int  # what this rank's context would take
    cap: int  # the most that this rank may hold there, whatever is free
    absent: int = 0  # sharers that aren't in the call
    exclusive: bool = False
    integrated: bool = False
    # The pools that it shares with other GPUs: each one's key, its free bytes, and on how many
    # GPUs ranks outside the call may draw on it.
    shared: tuple[tuple[str, int, int], ...] = ()


class Request(NamedTuple):
    """One rank's model, and the GPUs that it may use. Of equally free ones it takes the first."""

    layers: tuple[int, ...]
    overhead: float
    gpus: tuple[GpuRoom, ...]
    working: int = 0  # on each GPU that it uses, besides the layers

    @property
    def need(self) -> int:
        return math.ceil(sum(self.layers) * self.overhead)

    def room_for(self, load: int) -> int:
        return math.ceil(load * self.overhead) + self.working


class Grant(NamedTuple):
    """A GPU's UUID for each layer, or None if they don't fit, and the rank's room on each GPU."""

    homes: list[str] | None
    rooms: dict[str, int]


def allot(requests: Sequence[Request]) -> list[Grant]:
    """Give a node's ranks GPUs of their own if that fits every model, and shares otherwise.

    An integrated GPU is used only where the cards can't hold the models.
    """
    free = _free_for_these_ranks([gpu for request in requests for gpu in request.gpus])
    on_cards = [
        request._replace(gpus=tuple(g for g in request.gpus if not g.integrated) or request.gpus)
        for request in requests
    ]
    for attempt, share in product((on_cards, requests), (False, True)):
        grants = _in_turn(attempt, free, share)
        if all(grant.homes is not None for grant in grants):
            break
    return grants


def _free_for_these_ranks(sightings: Sequence[GpuRoom]) -> dict[str, int]:
    seen = Counter(gpu.uuid for gpu in sightings)
    users = Counter(key for key, _ in {(p[0], gpu.uuid) for gpu in sightings for p in gpu.shared})
    free: dict[str, int] = {}
    for gpu in sightings:
        parts = [nbytes // max(users[key], unseen) for key, nbytes, unseen in gpu.shared]
        ours = min([gpu.free, *parts]) * seen[gpu.uuid] // (seen[gpu.uuid] + gpu.absent)
        free[gpu.uuid] = min(ours, free.get(gpu.uuid, ours))
    return free


def _in_turn(requests: Sequence[Request], free: dict[str, int], share: bool) -> list[Grant]:
    left = dict(free)
    users: Counter[str] = Counter()
    grants: dict[int, Grant] = {}
    # The ranks with the least choice go first, and then those with the largest models.
    turns = sorted(enumerate(requests), key=lambda pair: (len(pair[1].gpus), -pair[1].need))
    for rank, request in turns:
        gpus = {gpu.uuid: gpu for gpu in request.gpus}
        rooms = {
            uuid: _pages(min(left[uuid] - gpu.context, gpu.cap))
            if not users[uuid] or (share and not gpu.exclusive)
            else 0
            for uuid, gpu in gpus.items()
        }
        homes = fewest(request, {uuid: max(0, n - request.working) for uuid, n in rooms.items()})
        if homes is not None:
            loads = load_of(request.layers, homes)
            rooms = {
                uuid: min(rooms[uuid], _pages(request.room_for(load) + PAGE - 1))
                for uuid, load in loads.items()
            }
            for uuid, claim in rooms.items():
                left[uuid] -= claim + gpus[uuid].context
                users[uuid] += 1
        grants[rank] = Grant(homes, rooms)
    # What no rank claimed is divided among the GPU's users.
    for rank, request in turns:
        homes, rooms = grants[rank]
        for gpu in request.gpus:
            if homes is not None and gpu.uuid in rooms:
                spare = left[gpu.uuid] // users[gpu.uuid]
                rooms[gpu.uuid] = _pages(min(rooms[gpu.uuid] + spare, gpu.cap))
    return [grants[rank] for rank in range(len(requests))]


def _pages(nbytes: int) -> int:
    return max(0, nbytes - nbytes % PAGE)


def load_of(layers: Sequence[int], homes: Sequence[_Home]) -> dict[_Home, int]:
    loads = dict.fromkeys(homes, 0)
    for layer, home in zip(layers, homes, strict=True):
        loads[home] += layer
    return loads


def fewest(request: Request, rooms: dict[str, int]) -> list[str] | None:
    """Each layer's GPU, on the fewest GPUs that hold the model with its overhead, freest first."""
    freest = sorted((uuid for uuid in rooms if rooms[uuid]), key=lambda uuid: -rooms[uuid])
    for count in range(1, len(freest) + 1):
        chosen = [rooms[uuid] for uuid in freest[:count]]
        if sum(chosen) < request.need:
            continue
        for pack in (_in_order, _largest_first):
            places = pack(request.layers, chosen)
            if places and sum(chosen[place] for place in set(places)) >= request.need:
                return [freest[place] for place in places]
    return None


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
