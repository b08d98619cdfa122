"""What a sharded module does around each pass: it takes and gives plain tensors, in step."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NamedTuple

from rankmap import _vendors
from rankmap.models._plan import Split
from rankmap.models._source import need


class Meshes(NamedTuple):
    own: Any
    host: Any  # under gloo with weights on a GPU, the same ranks on the CPU; otherwise None

    def redistribute(self, tensor: Any, placement: Any) -> Any:
        """gloo crashes in DTensor's all-gather of GPU tensors, so it gets only all-reduces of them.

        Any change to or from a shard gathers, forward or backward, and so goes through the host.
        """
        (before,) = tensor.placements
        gathers = before != placement and (before.is_shard() or placement.is_shard())
        if self.host is None or not gathers:
            return tensor.redistribute(placements=[placement])
        if before.is_partial():  # an embedding's keeps a mask on the GPU, so it is summed there
            tensor = tensor.redistribute(placements=[need("torch.distributed.tensor").Replicate()])
        moved = _on_mesh(tensor, self.host, "cpu").redistribute(placements=[placement])
        return _on_mesh(moved, self.own, tensor.device)


def _on_mesh(tensor: Any, mesh: Any, device: Any) -> Any:
    local = tensor.to_local().to(device)
    return type(tensor).from_local(
        local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


def add_hooks(module: Any, split: Split, meshes: Meshes) -> None:
    """Run a module whose weights are cut already.

    torch's `parallelize_module` won't do: it takes the ranks' parts to be equal, unties tied
    parameters, gathers in a way that crashes gloo on a GPU, and has hooks that can't be pickled.
    """
    if split.dim is not None:
        module.register_forward_pre_hook(partial(_enter, split, meshes))
        module.register_forward_hook(partial(_leave, split, meshes))
    if split.sums_gradients:
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(_summed, meshes.own))


def _enter(split: Split, meshes: Meshes, module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local = inputs[0]
    if split.takes_part:
        # Without the whole shape, DTensor would assume that the ranks' parts are equal.
        whole = local.new_empty((*local.shape[:-1], module.in_features), device="meta")
        tensor = DTensor.from_local(
            local, meshes.own, [Shard(local.ndim - 1)], shape=whole.shape, stride=whole.stride()
        )
    else:
        tensor = DTensor.from_local(local, meshes.own, [Replicate()])
        if split.dim == 1 and hasattr(module, "in_features"):
            tensor = meshes.redistribute(tensor, Shard(local.ndim - 1))
    return (tensor, *inputs[1:])


def _leave(split: Split, meshes: Meshes, module: Any, inputs: tuple[Any, ...], output: Any) -> Any:
    from torch.distributed.tensor import Replicate, Shard

    wanted = Shard(output.ndim - 1) if split.gives_part else Replicate()
    return meshes.redistribute(output, wanted).to_local()


def _summed(mesh: Any, gradient: Any) -> Any:
    total = gradient.contiguous().clone()
    need("torch.distributed").all_reduce(total, group=mesh.get_group())
    return total


def keep_in_step(module: Any, mesh: Any, device: Any, barrier: Callable[[], None]) -> None:
    """Keep the ranks on one stream of random numbers.

    They compute one model. Ranks that drew other tokens, or dropped other units, would each feed
    the others' sums with a different input. A mesh can be pickled with the module, unlike a group.
    """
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
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(getattr(torch, device.type).get_rng_state(device))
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
