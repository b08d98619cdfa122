"""Keeping the ranks of a sharded module on one stream of random numbers.

They compute one model. Ranks that drew other tokens, or dropped other units, would each feed the
others' sums with a different input.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from rankmap import _vendors
from rankmap.models._extra import need


def keep_in_step(module: Any, mesh: Any, device: Any, barrier: Callable[[], None]) -> None:
    """A mesh can be copied and pickled with the module, which its group can't."""
    _take_rank_0s_state(mesh.get_group(), device, barrier)
    if callable(generate := getattr(module, "generate", None)):
        # A program may have seeded its ranks apart since, or drawn on only one of them.
        wrapper = partial(_generate, generate, mesh, device)
        module.generate = update_wrapper(wrapper, generate, ("__name__", "__doc__"), ())


def talks_on_gpus(group: Any) -> bool:
    backend = need("torch").distributed.get_backend(group)
    return any(vendor.labels.collectives in backend for vendor in _vendors.VENDORS)


def _generate(
    generate: Callable[..., Any], mesh: Any, device: Any, /, *args: Any, **kwargs: Any
) -> Any:
    _take_rank_0s_state(mesh.get_group(), device)
    return generate(*args, **kwargs)


def _take_rank_0s_state(group: Any, device: Any, barrier: Callable[[], None] | None = None) -> None:
    torch = need("torch")
    dist, gpus = torch.distributed, device.type != "cpu" and getattr(torch, device.type)
    states = [torch.get_rng_state(), *([gpus.get_rng_state(device)] if gpus else [])]
    joined = torch.cat(states)
    joined = joined.to(device) if talks_on_gpus(group) else joined
    if barrier:
        barrier()  # a rank that has failed must not leave the others in torch's broadcast
    dist.broadcast(joined, dist.get_global_rank(group, 0), group)
    own, *others = (part.clone() for part in joined.cpu().split(list(map(len, states))))
    torch.set_rng_state(own)
    if gpus:
        gpus.set_rng_state(others[0], device)
