"""Starting torch's process group, with no address to set."""

import atexit
import os
import socket
import sys
import time
from datetime import timedelta
from functools import partial
from typing import Any, cast

from rankmap import _vendors
from rankmap._core.errors import BindError, import_extra
from rankmap._core.text import host_name
from rankmap._job.signals import always_collective
from rankmap._job.store import JobTeam
from rankmap._job.team import Team
from rankmap._job.teams import Comm
from rankmap._placement.bind import bind
from rankmap._placement.device import Device, assignment_of
from rankmap._placement.process import PROCESS

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 20
_STORE_TIMEOUT = timedelta(minutes=5)


@always_collective
def init_torch_distributed(comm: Comm = None, *, backend: str | None = None) -> Device:
    """Bind, start torch's default process group over `comm`, and return the device. Collective.

    RANK, WORLD_SIZE and LOCAL_RANK (the ordinal) are exported for transformers and accelerate.

    Args:
        comm: The ranks of the group. With None they meet where torchrun's variables say. With a
            torch process group, the default one has started already.
        backend: One of torch's. The default is NCCL (on Intel's GPUs, XCCL) where every rank has a
            GPU of its own, and gloo otherwise.

    Returns:
        The device that this rank is now on.

    Raises:
        BindError: The rank can't be bound, rank 0 can't be reached, or the backend can't work.
        LauncherError: `comm` is None, and nothing says where the ranks meet.
        RankFailedError: Another rank failed.

    Example:
        >>> device = rankmap.init_torch_distributed(comm)
        >>> torch.distributed.get_backend()
        'gloo'
    """
    team = torch_team(comm, "init_torch_distributed")
    with team.call("init_torch_distributed"):
        return join(team, backend)


def torch_team(comm: Comm, call: str, always: bool = False) -> Team:
    """With no `comm` it is the launcher's job, or once a group has started, only this rank.

    `always` asks for that group's ranks instead.
    """
    if comm is not None:
        return PROCESS.teams.of(comm)
    dist = _torch_distributed()
    if not dist.is_initialized():
        return PROCESS.teams.over_torch.meet(call)
    return PROCESS.teams.of(dist.group.WORLD if always else None)


def _torch_distributed() -> Any:
    return import_extra("torch.distributed", "torch", "init_torch_distributed")


def join(team: Team, backend: str | None) -> Device:
    """Use inside `team.call`."""
    dist = _torch_distributed()  # before bind, so that bind checks torch's device too
    _check_backend(backend, dist)
    team.require_same(backend=backend, state_of_the_process_group=dist.is_initialized())
    is_started = dist.is_initialized()
    if is_started and team.uses_mpi:
        _check_ranks(team, dist)
    device = bind(cast(Comm, team))
    if not is_started:
        _start(team, device, backend, dist)
    _export(team, device, dist)
    return device


def _check_ranks(team: Team, dist: Any) -> None:
    if (dist.get_rank(), dist.get_world_size()) != (team.rank, team.size):
        raise BindError(
            f"torch's process group has already started, with this process as rank "
            f"{dist.get_rank()} of {dist.get_world_size()}, but in comm it is rank {team.rank} "
            f"of {team.size}.\nCall torch.distributed.destroy_process_group() first."
        )


def _export(team: Team, device: Device, dist: Any) -> None:
    """Set the variables without which transformers and accelerate move every rank to GPU 0."""
    local_rank = PROCESS.job.locate(team).local_rank or 0
    variables = {
        "RANK": dist.get_rank(),
        "WORLD_SIZE": dist.get_world_size(),
        "LOCAL_RANK": local_rank if device.kind == "cpu" else device.ordinal,
    }
    if team.uses_mpi:
        variables["LOCAL_WORLD_SIZE"] = len(team.neighbours(None))
        # On the CPU, accelerate refuses several nodes without this, though it makes no use of it.
        variables["MASTER_ADDR"] = team.broadcast(_own_address())
    if (device.kind == "cpu" or device.simulated) and "ACCELERATE_USE_CPU" not in os.environ:
        variables["ACCELERATE_USE_CPU"] = "true"  # or Accelerator() takes each rank for a lone one
    PROCESS.job.export({name: str(value) for name, value in variables.items()})


def _own_address() -> str:
    return PROCESS.job.variables().get("MASTER_ADDR") or host_name()


def _check_backend(backend: str | None, dist: Any) -> None:
    if backend is not None:
        names = [part.rpartition(":")[2] for part in str(backend).lower().split(",")]
        if not isinstance(backend, str) or not all(map(dist.is_backend_available, names)):
            raise ValueError(f"backend is {backend!r}, which this torch doesn't have. Try 'gloo'.")


def _start(team: Team, device: Device, backend: str | None, dist: Any) -> None:
    backend, device_id = _choose_backend(team, device, backend, dist)
    job_team = team if isinstance(team, JobTeam) else None
    meeting = job_team.fresh_store() if job_team else _store_over_mpi(team, dist)
    team.barrier()  # torch's own start waits for every rank, so all must have come this far
    dist.init_process_group(
        backend, store=meeting, rank=team.rank, world_size=team.size, device_id=device_id
    )
    if job_team:
        PROCESS.teams.over_torch.hand_over(job_team, dist.group.WORLD)
    if backend == "gloo":
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish, dist)


def _choose_backend(team: Team, device: Device, backend: str | None, dist: Any) -> tuple[str, Any]:
    """The backend, and the device that NCCL is told of. Its barrier would otherwise guess one."""
    gpu = None if device.simulated else assignment_of(device, PROCESS.state().machine).gpu
    vendor = _vendors.of(device.kind)
    native = vendor.labels.collectives
    others = [g for rank, g in team.neighbours((team.rank, gpu)) if g and rank != team.rank]
    (shares_a_gpu,) = team.on_any_rank(not gpu or gpu.uuid in [other.uuid for other in others])
    refusal = vendor.collectives_refusal(gpu, others, _nccl_version) if gpu else ""
    refusal = team.first_complaint(refusal)
    native_works = not shares_a_gpu and not refusal
    natives = [each.labels.collectives for each in _vendors.VENDORS]
    if backend is None:
        backend = native if native_works and getattr(dist, f"is_{native}_available")() else "gloo"
    elif backend.lower() in natives and shares_a_gpu:
        raise BindError(
            f"{backend.upper()} needs a GPU of its own for every rank, and some ranks share one or "
            "have none.\nPass backend='gloo', or run one rank for each GPU."
        )
    elif backend.lower() == native and refusal:
        raise BindError(refusal)
    return backend, device.to_torch() if native_works and native in backend.lower() else None


def _nccl_version() -> tuple[int, ...]:
    torch = sys.modules["torch"]
    return tuple(torch.cuda.nccl.version()) if torch.distributed.is_nccl_available() else ()


def _let_gloo_finish(dist: Any) -> None:
    """gloo's threads abort the process if they still hold a tensor when Python shuts down."""
    if dist.is_initialized():
        dist.destroy_process_group()
    # That joins them only if nothing else holds the group, and a DTensor's mesh does. They then
    # need a turn with the GIL, and torch has no call that waits for them.
    time.sleep(0.2)


def _store_over_mpi(team: Team, dist: Any) -> Any:
    """Collective. Rank 0 starts to serve torch's store, and the others connect to it."""
    one_node = len(team.neighbours(None)) == team.size
    meeting, address = None, None
    if team.rank == 0:
        # The kernel picks the port and it stays open, so two jobs can't take the same one.
        listener = socket.create_server((_LOOPBACK if one_node else "", 0), backlog=4096)
        host = _LOOPBACK if one_node else _own_address()
        address = host, listener.getsockname()[1]
        _reach(*address)
        options = {"is_master": True, "timeout": _STORE_TIMEOUT, "wait_for_workers": False}
        serve = partial(dist.TCPStore, *address, master_listen_fd=listener.detach(), **options)
        try:
            meeting = serve()
        except NotImplementedError:  # torch 2.7's usual server can't take an open socket
            meeting = serve(use_libuv=False)
    address = team.broadcast(address)
    assert address
    if meeting is None:
        _reach(*address)
        meeting = dist.TCPStore(*address, timeout=_STORE_TIMEOUT)
    return meeting


def _reach(host: str, port: int) -> None:
    """Fail soon and clearly where torch would try again for minutes."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise BindError(
            f"{host_name()} can't reach rank 0 at {host}:{port}: {error}.\n"
            "Set MASTER_ADDR to an address of rank 0's node that every node can reach."
        ) from None
