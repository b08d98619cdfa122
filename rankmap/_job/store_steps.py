"""One step of the vote, as keys in torch's store.

Every rank adds its part to one key, and the last to do so works out the whole step. It writes what
the messages bring once for all the ranks that get the same, and then the outcome, which is short,
since the others poll for it. A key is written anew only when all have posted their next parts, so
all have read it by then.
"""

import io
import pickle
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rankmap._job.team import Message

NOTHING = b"-"
# torch's server hangs up on a value of over 8 MiB. Its `multi_set` is no way round that: the server
# begins one anew as each packet of it arrives, so the time grows with the square of its length.
_PIECE = 1 << 20
_BLOCK = 64  # the ranks whose parts of a scatter are under one key


def peek(store: Any, key: str) -> bytes:
    """A value, or NOTHING. Unlike `get` this never blocks, and takes one round trip."""
    return bytes(store.compare_set(key, NOTHING, NOTHING))


def _pieces(data: bytes) -> list[bytes]:
    return [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]


def post(store: Any, rank: int, node: str, ballot: "array[int]", message: Message | None) -> None:
    """Add a rank's part. Other ranks' pieces may come between its own, so each has its number."""
    pattern, data, root = message or ("", b"", 0)
    for piece in _pieces(pickle.dumps((ballot.tobytes(), node, pattern, data, root))):
        store.append("parts", pickle.dumps((rank, piece)))


def _take_parts(store: Any, size: int) -> list[bytes]:
    posted = peek(store, "parts")
    store.set("parts", b"")
    stream, parts = io.BytesIO(posted), [b""] * size
    while stream.tell() < len(posted):
        rank, piece = pickle.load(stream)
        parts[rank] += piece
    return parts


def conclude(store: Any, step: int, size: int) -> Sequence[int]:
    """Answer all the ranks, which have posted their parts, and return the vote's outcome."""
    # A tuple kept for each rank would set off Python's collector, and double the time.
    ballots, nodes, data, kinds = [], [], [], set()
    for ballot, node, pattern, sent, root in map(pickle.loads, _take_parts(store, size)):
        ballots.append(ballot)
        nodes.append(node)
        data.append(sent)
        kinds.add((pattern, root))
    if len(kinds) == 1:  # if not, some rank has failed or is in another call
        for key, delivery in _deliveries(pattern, root, nodes, data):
            first, *rest = _pieces(pickle.dumps((step, delivery)))
            store.set(key, first)
            for piece in rest:
                store.append(key, piece)
    minima = list(map(min, _columns(ballots)))
    store.set("outcome", pickle.dumps((step, minima)))
    return minima


def _read(store: Any, key: str, step: int) -> list[Any]:
    """Nothing, if the key wasn't written in that step."""
    written = peek(store, key)
    if written == NOTHING:
        return []
    its_step, items = pickle.loads(written)
    return list(items) if its_step == step else []


def outcome(store: Any, step: int) -> Sequence[int]:
    """The vote's outcome, or nothing if some rank has yet to post its part."""
    return _read(store, "outcome", step)


def collect(store: Any, step: int, rank: int, node: str, message: Message) -> list[bytes]:
    """What a message brings a rank, once its vote has passed."""
    if message.pattern == "gather" and rank != 0:
        return []
    if message.pattern == "scatter":
        block, place = divmod(rank, _BLOCK)
        return _read(store, f"scattered/{block}", step)[place : place + 1]
    return _read(store, _key_of(node) if message.pattern == "node" else "delivery", step)


def _key_of(node: str) -> str:
    return f"delivery/{node!a}"


def _columns(rows: Sequence[bytes]) -> list[Sequence[int]]:
    """Of rows of 64-bit numbers. Ranks in different calls may send different lengths."""
    width = max(map(len, rows))
    numbers = array("q", b"".join(row.ljust(width, b"\0") for row in rows))
    count = width // numbers.itemsize
    return [numbers[place::count] for place in range(count)]


def _deliveries(
    pattern: str, root: int, nodes: Sequence[str], data: list[bytes]
) -> Iterator[tuple[str, list[bytes]]]:
    """Each key that ranks will collect from, with what it holds."""
    if pattern == "node":
        by_node = defaultdict(list)
        for node, each in zip(nodes, data, strict=True):
            by_node[node].append(each)
        for node, of_the_node in by_node.items():
            yield _key_of(node), of_the_node
    elif pattern == "gather":
        yield "delivery", data
    elif pattern == "broadcast":
        yield "delivery", [data[root]]
    elif pattern == "scatter":
        width = len(data[0]) // len(data)
        parts = [data[0][rank * width : (rank + 1) * width] for rank in range(len(data))]
        for block, first in enumerate(range(0, len(parts), _BLOCK)):
            yield f"scattered/{block}", parts[first : first + _BLOCK]
    elif pattern in ("minimum", "reduce"):
        operations, columns = (min, sum) if pattern == "reduce" else (min,), _columns(data)
        yield "delivery", [array("q", map(each, columns)).tobytes() for each in operations]
