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


def peek(store: Any, key: str) -> bytes:
    """A value, or NOTHING. Unlike `get` this never blocks, and takes one round trip."""
    return bytes(store.compare_set(key, NOTHING, NOTHING))


def _pieces(data: bytes) -> list[bytes]:
    return [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]


def post(store: Any, rank: int, node: str, ballot: Sequence[int], message: Message | None) -> None:
    """Add a rank's part. Other ranks' pieces may come between its own, so each has its number."""
    part = tuple(ballot), node, None if message is None else tuple(message)
    for piece in _pieces(pickle.dumps(part)):
        store.append("parts", pickle.dumps((rank, piece)))


def conclude(store: Any, step: int, size: int) -> Sequence[int]:
    """Answer all the ranks, which have posted their parts, and return the vote's outcome."""
    posted = peek(store, "parts")
    store.set("parts", b"")
    stream, parts = io.BytesIO(posted), [b""] * size
    while stream.tell() < len(posted):
        rank, piece = pickle.load(stream)
        parts[rank] += piece
    ballots, nodes, messages = zip(*map(pickle.loads, parts), strict=True)
    for key, delivery in _deliveries(nodes, messages):
        first, *rest = _pieces(pickle.dumps(delivery))
        store.set(key, first)
        for piece in rest:
            store.append(key, piece)
    minima = list(map(min, zip(*ballots, strict=True)))
    store.set("outcome", pickle.dumps((step, minima)))
    return minima


def outcome(store: Any, step: int) -> Sequence[int]:
    """The vote's outcome, or nothing if some rank has yet to post its part."""
    written = peek(store, "outcome")
    if written == NOTHING:
        return []
    concluded, minima = pickle.loads(written)
    return list(minima) if concluded == step else []


def collect(store: Any, rank: int, node: str, message: Message) -> list[bytes]:
    """What a message brings a rank, once its vote has passed."""
    if message.pattern == "gather" and rank != 0:
        return []
    key = _key_of(node) if message.pattern == "node" else "delivery"
    return list(pickle.loads(peek(store, key)))


def _key_of(node: str) -> str:
    return f"delivery/{node!a}"


def _deliveries(nodes: Sequence[str], messages: Sequence[Any]) -> Iterator[tuple[str, list[bytes]]]:
    """Each key that ranks will collect from, with what it holds."""
    # Ranks that have failed, or are in different calls, send what they like. Their vote fails, so
    # nothing is collected.
    if None in messages:
        return
    patterns, data, roots = zip(*messages, strict=True)
    if len(set(patterns)) > 1:
        return
    pattern = patterns[0]
    if pattern == "node":
        by_node = defaultdict(list)
        for node, each in zip(nodes, data, strict=True):
            by_node[node].append(each)
        for node, of_the_node in by_node.items():
            yield _key_of(node), of_the_node
    elif pattern == "gather":
        yield "delivery", list(data)
    elif pattern == "broadcast":
        yield "delivery", [data[roots[0]]]
    else:
        columns = list(zip(*(array("q", each) for each in data), strict=False))
        operations = (min, sum) if pattern == "reduce" else (min,)
        yield "delivery", [array("q", map(each, columns)).tobytes() for each in operations]
