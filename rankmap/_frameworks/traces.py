"""What a trial of `measure` or a dry run allocated, and what a framework must do to record that."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from rankmap._core.errors import CannotPredictError
from rankmap._frameworks.pools import Pool, Rules, Taken

MOST_BLOCKS = 200_000  # in one trace. Fitting and replaying that many takes some seconds
Line = tuple[str, int]  # a file, and a number in it
Site = tuple[Line, ...]  # the calls that led to an allocation, with the innermost first


class Block(NamedTuple):
    site: Site
    nbytes: int
    stream: int = 0


class Trace:
    """Each block, and the order in which they came and went."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.events: list[int] = []  # a block's place when it is made, and ~place when it is freed
        self.give_backs: set[int] = set()  # the blocks before which the step emptied the cache
        self._places: dict[int, int] = {}  # of the live blocks, by address

    def allocate(self, address: int, block: Block) -> int:
        """Return the block's place."""
        self.free(address)  # a hook may have missed that, as when another thread did it
        place = self._places[address] = len(self.blocks)
        self.blocks.append(block)
        self.events.append(place)
        return place

    def free(self, address: int) -> None:
        """A block from before the trace is passed over."""
        if address in self._places:
            self.events.append(~self._places.pop(address))

    def give_back(self) -> None:
        self.give_backs.add(len(self.blocks))

    def kept(self) -> list[int]:
        """The places of the blocks that were never freed."""
        return list(self._places.values())

    def without(self, places: Set[int]) -> "Trace":
        if not places:
            return self
        rest = Trace()
        for event in self.events:
            if event < 0:
                rest.free(~event)
            elif event not in places:
                rest.allocate(event, self.blocks[event])
        return rest

    def with_sizes(self, sizes: Iterable[int]) -> "Trace":
        resized = copy.copy(self)
        resized.blocks = [
            Block(block.site, nbytes, block.stream)
            for block, nbytes in zip(self.blocks, sizes, strict=True)
        ]
        return resized

    def play(self, pool: Pool, places: Container[int] | None = None) -> dict[int, int]:
        """Take the blocks, or some of them, from a pool.

        Returns the places of those that were live when the most was, and what each took.
        """
        taken: dict[int, Taken] = {}
        sizes: dict[int, int] = {}
        live = most = fullest = 0
        for moment, event in enumerate(self.events, 1):
            if event in self.give_backs:
                pool.give_back()
            if event < 0 and ~event in taken:
                live -= sizes[~event]
                pool.free(taken.pop(~event))
            elif event >= 0 and self.blocks[event].nbytes and (places is None or event in places):
                taken[event] = pool.take(self.blocks[event].nbytes, self.blocks[event].stream)
                sizes[event] = taken[event].size
                live += sizes[event]
                if live > most:
                    most, fullest = live, moment
        until_then = set(self.events[:fullest])
        return {p: size for p, size in sizes.items() if p in until_then and ~p not in until_then}

    def peak(self) -> int:
        """The most bytes that were live at once."""
        live = most = 0
        for event in self.events:
            if event >= 0:
                live += self.blocks[event].nbytes
                most = max(most, live)
            else:
                live -= self.blocks[~event].nbytes
        return most


def too_many(what: str, most: int) -> CannotPredictError:
    return CannotPredictError(
        f"A trial made over {most:,} {what}, which is more than measure can follow.\nLet step run "
        "only a few iterations of its loop: memory seldom grows after those."
    )


class Held(NamedTuple):
    """What a pool has taken from the driver since it began to be recorded."""

    nbytes: int = 0
    rounding: int = 0  # what a driver adds to that if it hands out pages of 2 MiB


class Recorder(ABC):
    """Records one framework's pool for one trial. `held` is about the device of one ordinal."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.rules = Rules()
        self.ordinals: set[int] = set()  # the devices on which it saw allocations
        self.addresses: list[int] = []  # one in each segment that the pool took

    @abstractmethod
    def recording(self) -> AbstractContextManager[None]:
        """The attributes are complete once this has ended, and nothing is left switched on."""

    def held(self) -> Held:
        return Held()

    def check(self, most_held: int) -> None:
        """Raise CannotPredictError if what it has recorded can't be relied on."""
        if len(self.trace.blocks) > MOST_BLOCKS:
            raise too_many("arrays on the GPU", MOST_BLOCKS)


class Unrecorded(Recorder):
    """For a pool that has no hooks. It refuses a trial in which the pool's figures changed."""

    def __init__(self, figures: Callable[[], object], refusal: str) -> None:
        super().__init__()
        self._figures, self._refusal = figures, refusal
        self._seen: list[object] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.held()
        yield
        self.held()

    def held(self) -> Held:
        self._seen.append(self._figures())
        return Held()

    def check(self, most_held: int) -> None:
        if any(each != self._seen[0] for each in self._seen):
            raise CannotPredictError(self._refusal)
