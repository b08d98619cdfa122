"""What the ranks of a call can ask of each other, and what that needs from a transport.

A collective call runs inside `with team.call(name)`, and every rank takes the same steps there.
"""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

from rankmap._core.text import host_name
from rankmap._job.launchers import World

_T = TypeVar("_T")
TIMEOUT = "RANKMAP_TIMEOUT"
GRACE_SECONDS = 5  # how long a rank that has to leave waits to tell the others in good order


class Team:
    """The ranks of a call. This base class is a process that sends no messages."""

    rank = 0
    size = 1
    has_comm = False
    uses_mpi = False
    spans_world = False
    within_world = True  # false where the ranks come from several worlds, as after Spawn

    def call(self, name: str, limit: float = math.inf) -> "Team":
        """`limit` is the seconds to wait, for a rank that isn't sure that the others will come."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        pass

    def leave_within(self, seconds: float) -> None:
        """This rank is about to raise, and the others may be stuck in the user's own messages.

        It waits only so long to tell them. If they never come, the job ends when this process does.
        """

    def barrier(self) -> None:
        """Wait until every rank has come this far without an error."""

    def minimum(self, numbers: Sequence[int]) -> Sequence[int]:
        """Each number's minimum over the ranks."""
        return numbers

    def reduce(self, numbers: Sequence[int]) -> tuple[Sequence[int], ...]:
        """Each number's minimum, maximum and sum over the ranks."""
        return numbers, numbers, numbers

    def neighbours(self, item: _T) -> list[_T]:
        """The item of each rank on this node, in rank order."""
        return [item]

    def gather(self, item: _T) -> list[_T]:
        """Every rank's item on rank 0, and nothing on the others."""
        return [item]

    def broadcast(self, item: _T, root: int = 0) -> _T:
        return item

    def scatter(self, numbers: Sequence[int]) -> Sequence[int]:
        """This rank's part of rank 0's numbers, which are divided equally and in order."""
        return numbers

    def on_any_rank(self, *conditions: bool) -> list[bool]:
        return [not absent for absent in self.minimum([not each for each in conditions])]

    def first_rank(self, condition: bool) -> int | None:
        """The lowest rank on which the condition holds."""
        (first,) = self.minimum([self.rank if condition else self.size])
        return first if first < self.size else None

    def first_complaint(self, complaint: str) -> str:
        """The complaint of the lowest rank that has one, or "" if none has."""
        who = self.first_rank(bool(complaint))
        return "" if who is None else self.broadcast(complaint, who)

    def require_same(self, **arguments: object) -> None:
        """Raise ValueError on every rank unless all passed what rank 0 did."""
        first = self.broadcast(arguments)
        differs = self.first_rank(arguments != first)
        if differs is not None:
            other, host = self.broadcast((arguments, host_name()), differs)
            name = next(name for name in first if first[name] != other[name])
            raise ValueError(
                f"The ranks must pass the same {name}, but rank 0 passed {first[name]!r} and "
                f"rank {differs} on {host} passed {other[name]!r}."
            )


ALONE = Team()

Pattern = Literal["minimum", "reduce", "node", "gather", "broadcast", "scatter"]


class Message(NamedTuple):
    """One rank's part of a collective step, and by its pattern what the rank gets back.

    - minimum: the data are 64-bit numbers; their minima over the ranks.
    - reduce: the same; their minima, and then their sums.
    - node: the data of each rank on this node.
    - gather: every rank's data on rank 0, and nothing on the others.
    - broadcast: the data of `root`.
    - scatter: the rank's own of the equal parts of rank 0's data.
    """

    pattern: Pattern
    data: bytes
    root: int = 0


Wait = Callable[[Callable[[], object]], None]  # returns once its argument gives something true


class RefusedError(Exception):
    """A transport can't begin a call. Every rank raises this, so they are still in step."""


class Transport(ABC):
    """No method blocks on another rank except through `wait`, which may raise."""

    rank: int
    size: int
    uses_mpi = False
    spans_world = False
    within_world = True
    longest_wait = float("inf")

    @abstractmethod
    def enter(self, wait: Wait) -> World | None:
        """Collective. A call begins. If a whole world has just met, return this rank's place.

        RefusedError if it can't begin, which all the ranks then know.
        """

    @abstractmethod
    def vote(self, ballot: "array[int]", message: Message | None, wait: Wait) -> Sequence[int]:
        """Each number's minimum over the ranks. All ballots have one length.

        `message` is what this rank sends next if the vote passes, so it may travel along.
        """

    @abstractmethod
    def deliver(self, message: Message, width: int, wait: Wait) -> list[bytes]:
        """Finish the step whose vote has just passed. Data may be padded with zeros to `width`."""

    def leave(self) -> None:
        """A call has cast its last vote."""
        return

    @abstractmethod
    def give_up(self, news: str) -> None:
        """Leave word for the other ranks that this one has left in mid-step, for good."""

    def end_with_this_process(self) -> None:
        """End the job then, unless the others have reached the vote that this rank gave up."""
        return

    @abstractmethod
    def who_left(self) -> str:
        """The word that another rank has left, or ""."""
