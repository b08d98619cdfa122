"""Starting torch's process group, with no address to set."""

import atexit
import os
import socket
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rankmap import _job, _mpi
from rankmap._bind import bind
from rankmap._device import Device
from rankmap._errors import BindError, LauncherError
from rankmap._rules import launchers
from rankmap._text import host_name

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 20
_STORE_TIMEOUT = timedelta(minutes=5)


def init_torch_distributed(
    comm: "Intracomm | None" = None, *, backend: str | None = None
) -> Device:
    """Bind, start torch's default process group over `comm`, and return the device. Collective.

    The backend is NCCL where every rank has a GPU of its own, and gloo otherwise. With
    `comm=None` the ranks meet where torchrun's variables say. RANK, WORLD_SIZE and LOCAL_RANK (the
    ordinal) are exported for transformers and accelerate.
    """
    team = _mpi.team_of(comm)
    with team.call("init_torch_distributed"):
        import torch.distributed as dist  # before bind, so that bind checks torch's device too

        _check_backend(backend, dist)
        team.require_same(backend=backend, state_of_the_process_group=dist.is_initialized())
        device = bind(comm)
        if not dist.is_initialized():
            _start(team, device, backend, dist)
        elif team.has_comm and (dist.get_rank(), dist.get_world_size()) != (team.rank, team.size):
            raise BindError(
                f"torch's process group has already started, with this process as rank "
                f"{dist.get_rank()} of {dist.get_world_size()}, but in comm it is rank {team.rank} "
                f"of {team.size}.\nCall torch.distributed.destroy_process_group() first."
            )
        _export(team, device, dist)
    return device


def _export(team: _mpi.Team, device: Device, dist: Any) -> None:
    launch = _job.locate(team)
    variables = {
        "RANK": dist.get_rank(),
        "WORLD_SIZE": dist.get_world_size(),
        "LOCAL_RANK": launch.local_rank or 0 if device.kind == "cpu" else device.ordinal,
    }
    if team.has_comm:
        variables["LOCAL_WORLD_SIZE"] = len(team.neighbour_objects(None))
        # On the CPU, accelerate refuses several nodes without this, though it makes no use of it.
        variables["MASTER_ADDR"] = team.broadcast(_own_address())
    if (device.kind == "cpu" or device.simulated) and "ACCELERATE_USE_CPU" not in os.environ:
        variables["ACCELERATE_USE_CPU"] = "true"  # or Accelerator() takes each rank for a lone one
    _job.export({name: str(value) for name, value in variables.items()})


def _own_address() -> str:
    return _job.launcher_variables().get("MASTER_ADDR") or host_name()


def _check_backend(backend: str | None, dist: Any) -> None:
    if backend is not None:
        names = [part.rpartition(":")[2] for part in str(backend).lower().split(",")]
        if not isinstance(backend, str) or not all(map(dist.is_backend_available, names)):
            raise ValueError(f"backend is {backend!r}, which this torch doesn't have. Try 'gloo'.")


def _start(team: _mpi.Team, device: Device, backend: str | None, dist: Any) -> None:
    identity = device.uuid if device.kind != "cpu" and not device.simulated else ""
    if team.has_comm:
        here = team.neighbour_objects(identity)
        own_gpus = bool(team.lowest([bool(identity) and here.count(identity) == 1])[0])
        rank, size = team.rank, team.size
        store = _store_over_mpi(team, len(here) == size, dist)
    else:
        store, rank, size = _store_from_launcher(team, dist)
        # torchrun keeps one store across restarts, and a process may start a group twice.
        attempt = store.add(f"rankmap/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{rank}", 1)
        store = dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{attempt}", store)
        store.set(f"gpu/{rank}", identity and f"{host_name()} {identity}")
        gpus = store.multi_get([f"gpu/{other}" for other in range(size)])
        own_gpus = all(gpus) and len(set(gpus)) == size
    if backend is None:
        backend = "nccl" if own_gpus and dist.is_nccl_available() else "gloo"
    elif backend.lower() == "nccl" and not own_gpus:
        raise BindError(
            "NCCL needs a GPU of its own for every rank, and some ranks share one or have none.\n"
            "Pass backend='gloo', or run one rank for each GPU."
        )
    team.lowest(())  # torch's own start waits for every rank, so all must have come this far
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    if backend == "gloo":
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish, dist)


def _let_gloo_finish(dist: Any) -> None:
    """gloo's threads abort the process if they still hold a tensor when Python shuts down."""
    if dist.is_initialized():
        dist.destroy_process_group()
    # That joins them only if nothing else holds the group, and a DTensor's mesh does. They then
    # need a turn with the GIL, and torch has no call that waits for them.
    time.sleep(0.2)


def _store_over_mpi(team: _mpi.Team, one_node: bool, dist: Any) -> Any:
    store, address = None, None
    if team.rank == 0:
        # The kernel picks the port and it stays open, so two jobs can't take the same one.
        listener = socket.create_server((_LOOPBACK if one_node else "", 0), backlog=4096)
        host = _LOOPBACK if one_node else _own_address()
        address = host, listener.getsockname()[1]
        _reach(*address)
        store = dist.TCPStore(
            *address,
            is_master=True,
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    address = team.broadcast(address)
    assert address
    if store is None:
        _reach(*address)
        store = dist.TCPStore(*address, timeout=_STORE_TIMEOUT)
    return store


def _reach(host: str, port: int) -> None:
    """Fail soon and clearly where torch would try again for minutes."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise BindError(
            f"{host_name()} can't reach rank 0 at {host}:{port}: {error}.\n"
            "Set MASTER_ADDR to an address of rank 0's node that every node can reach."
        ) from None


def _store_from_launcher(team: _mpi.Team, dist: Any) -> tuple[Any, int, int]:
    launch = _job.locate(team)
    if launch.job_size == 1 and launch.exact:
        return dist.HashStore(), 0, 1
    if not ("MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ):
        raise LauncherError(
            f"This process is one of {launch.job_size} ranks, but MASTER_ADDR and MASTER_PORT "
            "don't say where they meet.\nPass comm=MPI.COMM_WORLD, or start the job with torchrun."
        )
    rank = launchers.job_rank(_job.launcher_variables())
    store, rank, size = next(dist.rendezvous("env://", rank, launch.job_size))
    return store, rank, size
