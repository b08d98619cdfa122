"""Splitting a module's weights across ranks, with torch's DTensor."""

from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeVar

from rankmap import _mpi
from rankmap._distributed import init_torch_distributed
from rankmap._errors import RankFailedError
from rankmap._text import host_name
from rankmap.models import _plan
from rankmap.models._extra import need
from rankmap.models._plan import Split

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_Module = TypeVar("_Module")


def shard(module: _Module, comm: "Intracomm | None", plan: Any = "auto") -> _Module:
    """Apply a tensor-parallel plan to `module` in place, and return it. Collective.

    `plan` is the model's own, or a dict from module patterns to styles. All values are rank 0's,
    and what has no entry is replicated. Under NCCL the module moves to this rank's GPU.
    Under torchrun, `comm` is None.
    """
    team = _mpi.team_of(comm)
    with team.call("shard"):
        if comm is None:
            device = init_torch_distributed()
            splits = _agree_through_torch(module, plan)
        else:
            splits = _plan.resolve(module, plan, team.size)
            team.require_same(**_digests(module, splits))
            device = init_torch_distributed(comm)
        _apply(team, module, splits, device.to_torch())
    return module


def _agree_through_torch(module: Any, plan: Any) -> dict[str, Split]:
    """Under torchrun, only torch's own group can carry a refusal to the other ranks."""
    dist = need("torch.distributed")
    said: list[Any] = [None] * dist.get_world_size()
    try:
        splits = _plan.resolve(module, plan, len(said))
        digests = _digests(module, splits)
    except Exception as error:
        dist.all_gather_object(said, (host_name(), _mpi.story(error)))
        raise
    dist.all_gather_object(said, (host_name(), digests))
    for rank, (host, theirs) in enumerate(said):
        if isinstance(theirs, str):
            raise RankFailedError(f"rank {rank} on {host} failed in shard: {theirs}")
        if theirs != said[0][1]:
            raise ValueError(
                f"The ranks must pass the same plan and parameters, but those of rank {rank} on "
                f"{host} differ from rank 0's."
            )
    return splits


def _digests(module: Any, splits: dict[str, Split]) -> dict[str, str]:
    outline = [(name, t.shape, t.dtype, t.requires_grad, t.is_cpu) for name, t in _tensors(module)]
    return {
        name: blake2b(repr(value).encode(), digest_size=4).hexdigest()
        for name, value in (("plan", splits), ("parameters", outline))
    }


def _tensors(module: Any) -> list[tuple[str, Any]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _apply(team: _mpi.Team, module: Any, splits: dict[str, Split], own_device: Any) -> None:
    torch, mesh_api = need("torch"), need("torch.distributed.device_mesh")
    on_cpu = all(tensor.is_cpu for _, tensor in _tensors(module))
    stays = on_cpu and "nccl" not in torch.distributed.get_backend()
    device = torch.device("cpu") if stays else own_device
    team.lowest(())
    mesh = mesh_api.DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)

    dims: dict[int, int | None] = {}
    for name, split in splits.items():
        inner = module.get_submodule(name)
        if split.dim is not None:
            dims[id(inner.weight)] = split.dim
            if getattr(inner, "bias", None) is not None:
                dims[id(inner.bias)] = 0 if split.dim == 0 else None
    owners: dict[int, list[tuple[Any, str]]] = {}
    for inner in module.modules():
        for key, parameter in inner.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(parameter), []).append((inner, key))

    # One tensor at a time, so that a GPU never holds the whole model.
    tensors = [tensor for _, tensor in _tensors(module)]
    while tensors:
        tensor = tensors.pop()
        whole = tensor.detach().to(device).contiguous()
        team.lowest(())  # a rank that has failed must not leave the others in torch's broadcast
        torch.distributed.broadcast(whole.reshape(-1).view(torch.uint8), 0)
        if id(tensor) in dims:
            part = _part_of(whole, dims[id(tensor)], mesh, tensor.requires_grad)
            for inner, key in owners[id(tensor)]:
                inner.register_parameter(key, part)
        else:
            tensor.data, tensor.grad = whole, None
    for name, split in splits.items():
        _add_hooks(module.get_submodule(name), split, mesh)


def _part_of(whole: Any, dim: int | None, mesh: Any, requires_grad: bool) -> Any:
    torch, api = need("torch"), need("torch.distributed.tensor")
    placements = [api.Replicate() if dim is None else api.Shard(dim)]
    local = api.distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()
    # A view would keep the whole tensor alive.
    part = api.DTensor.from_local(
        local.clone(), mesh, placements, shape=whole.shape, stride=whole.stride()
    )
    parameter = torch.nn.Parameter(part, requires_grad)
    if requires_grad:  # an embedding's gradient would otherwise stay whole on every rank
        parameter.register_hook(lambda gradient: gradient.redistribute(placements=placements))
    return parameter


def _add_hooks(module: Any, split: Split, mesh: Any) -> None:
    if split.dim is not None:
        module.register_forward_pre_hook(partial(_enter, split, mesh))
        module.register_forward_hook(partial(_leave, split))
    if split.sums_gradients:
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(_summed)


def _enter(split: Split, mesh: Any, module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local = inputs[0]
    if split.takes_part:
        # Without the whole shape, DTensor would assume that the ranks' parts are equal.
        whole = local.new_empty((*local.shape[:-1], module.in_features), device="meta")
        tensor = DTensor.from_local(
            local, mesh, [Shard(local.ndim - 1)], shape=whole.shape, stride=whole.stride()
        )
    else:
        tensor = DTensor.from_local(local, mesh, [Replicate()])
        if split.dim == 1 and hasattr(module, "in_features"):
            tensor = tensor.redistribute(placements=[Shard(local.ndim - 1)])
    return (tensor, *inputs[1:])


def _leave(split: Split, module: Any, inputs: tuple[Any, ...], output: Any) -> Any:
    from torch.distributed.tensor import Replicate, Shard

    wanted = Shard(output.ndim - 1) if split.gives_part else Replicate()
    return output.redistribute(placements=[wanted]).to_local()


def _summed(gradient: Any) -> Any:
    total = gradient.contiguous().clone()
    need("torch.distributed").all_reduce(total)
    return total
