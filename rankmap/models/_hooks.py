"""What a sharded module does around each pass, so that its callers see plain tensors."""

from functools import partial
from typing import Any, NamedTuple

from rankmap.models._extra import need
from rankmap.models._plan import Split


class Meshes(NamedTuple):
    own: Any
    host: Any  # under gloo with weights on a GPU, the same ranks on the CPU; otherwise None

    def redistribute(self, tensor: Any, placement: Any) -> Any:
        """gloo crashes in DTensor's all-gather of GPU tensors, so it gets only all-reduces of them.

        Any change to or from a shard gathers, forward or backward, and so goes through the host.
        """
        (before,) = tensor.placements
        if (
            self.host is None
            or before == placement
            or not (before.is_shard() or placement.is_shard())
        ):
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


def hand_to_torch(module: Any, split: Split, meshes: Meshes) -> bool:
    """Let `parallelize_module` run a module whose weights are cut already, if it can.

    It serves a Linear that keeps its features in parts. The rest get the hooks below, because it
    takes the ranks' parts to be equal, makes new parameters and so unties tied ones, and gathers
    in a way that crashes gloo on a GPU. Nor does it cut the weights: it would want each module
    whole on the GPU first, and a rank that failed then would leave the others waiting.
    """
    from torch.distributed.tensor import parallel

    is_linear = isinstance(module, need("torch").nn.Linear)
    if not is_linear or meshes.host or not (split.gives_part or split.takes_part):
        return False
    if module.weight.shape[split.dim] % meshes.own.size():
        return False
    trains = {name: each.requires_grad for name, each in module.named_parameters()}
    style = parallel.ColwiseParallel() if split.gives_part else parallel.RowwiseParallel()
    parallel.parallelize_module(module, meshes.own, style, src_data_rank=None)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(trains[name])
    for hooks, ours in (module._forward_pre_hooks, _enter), (module._forward_hooks, _leave):
        last = next(reversed(hooks))
        hooks[last] = _Portable(hooks[last], ours, split, meshes)
    module.register_forward_hook(_finished)
    return True


class _Portable:
    """One of torch's hooks. Those can't be pickled, so a copy of the module gets ours instead."""

    def __init__(self, theirs: Any, *ours: Any) -> None:
        self._theirs, self._ours = theirs, ours

    def __call__(self, *arguments: Any) -> Any:
        return self._theirs(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, self._ours


def _finished(module: Any, inputs: Any, output: Any) -> Any:
    """torch's own hook returns a tensor whose sum may still be under way.

    Any operation on it waits and gives a plain tensor. Its `wait()` would cut the autograd graph.
    """
    return output.clone() if hasattr(output, "wait") else output


def add_hooks(module: Any, split: Split, meshes: Meshes) -> None:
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
