"""Keeping the ranks of a sharded module on one stream of random numbers.

They compute one model. Ranks that drew other tokens, or dropped other units, would each feed the
others' sums with a different input.
"""

from collections.abc import Callable
from typing import Any

from rankmap.models._inputs import digest, talks_on_gpus
from rankmap.models._source import need


def _states(device: Any) -> list[Any]:
    torch = need("torch")
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(getattr(torch, device.type).get_rng_state(device))
    return states


def state_digest(device: Any) -> str:
    return digest([state.numpy().tobytes() for state in _states(device)])


def take_rank_0s_state(group: Any, device: Any, barrier: Callable[[], None] | None = None) -> None:
    """Collective."""
    torch, states = need("torch"), _states(device)
    joined = torch.cat(states)
    if talks_on_gpus(group):
        joined = joined.to(device)
    if barrier:
        barrier()  # a rank that has failed must not leave the others in torch's broadcast
    torch.distributed.broadcast(joined, torch.distributed.get_global_rank(group, 0), group)
    states = [part.clone() for part in joined.cpu().split(list(map(len, states)))]
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        getattr(torch, device.type).set_rng_state(states[1], device)
