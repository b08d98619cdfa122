"""torch's groups, JAX, CuPy's kernels, pytest and Devito."""

import os
import sys
from importlib import import_module
from pathlib import Path

import rankmap
from rankmap._core.records import CONTEXT
from steps.rank import BOTH, MIB, output_of, step, title_of

ROOT = Path(__file__).resolve().parents[2]


@step(ranks=2, frameworks=["torch"], all_gpus=True)
def distributed(me):
    device = rankmap.init_torch_distributed(me.comm)
    if me.kernels:
        total = me.library.ones(1, device=device.to_torch())
        me.library.distributed.all_reduce(total)
        assert total.item() == 2
    backend = me.library.distributed.get_backend()
    me.barrier()
    me.library.distributed.destroy_process_group()
    return f"{backend} on {device}"


@step(frameworks=["torch"], is_slow=True)
def nccl(me):
    torch, dist = me.library, me.library.distributed
    rankmap.bind()
    before = rankmap.memory().free
    device = rankmap.init_torch_distributed().to_torch()
    assert (dist.get_backend(), dist.group.WORLD.bound_device_id) == ("nccl", device)
    total = torch.tensor([7.0]).to(device)
    dist.all_reduce(total)
    assert total.cpu().item() == 7
    if me.kernels:
        dist.barrier()
    assert rankmap.nbytes_avail_mapper(dist.group.WORLD).sharers["device"] == 1
    taken = before - rankmap.memory().free
    dist.destroy_process_group()
    return f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))} takes {taken // MIB} MiB"


@step(needs=["torch"], all_gpus=True, is_slow=True)
def torchrun(me):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return title_of(*command, "-m", "rankmap.check", "--allocate")


@step(ranks=2, frameworks=["jax"], needs=["jax_plugins", "kernels"], is_slow=True)
def jax_shares(me):
    """Three arrays fill the share, JAX refuses a fifth more, and cuBLAS starts beside the pools."""
    jax = me.library
    for name in "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
        os.environ.pop(name, None)
    device = rankmap.bind(me.comm, limit_memory=True)
    share = me.share()

    def zeros(mib):
        """Outside `jit`, the value to fill with would take some bytes of the pool too."""
        return jax.jit(lambda: jax.numpy.zeros((mib, MIB // 4), "float32"))().block_until_ready()

    third = share // MIB // 3
    blocks = [zeros(mib) for mib in (third, third, share // MIB - 2 * third)]
    assert blocks[0].devices() == {device.to_jax()}
    limit = blocks[0].device.memory_stats()["bytes_limit"]
    assert share <= limit <= share + (2 * MIB if me.comm else CONTEXT), (limit, share)
    me.barrier()
    try:
        zeros(share // MIB // 5)
    except Exception as error:
        assert rankmap.is_oom(error), error
    else:
        raise AssertionError("JAX allocated past its share")
    blocks.clear()  # the pool stays
    square = jax.numpy.ones((1024, 1024))
    (square @ square).block_until_ready()
    me.barrier()
    return f"three arrays filled a share of {share // MIB} MiB, in a pool of {limit // MIB}"


@step(2, ["cupy"], ["mpirun", "kernels"])
def stencil(me):
    sys.path.insert(0, str(ROOT / "examples"))
    example = import_module("stencil")
    assert example.array_library(me.comm) is me.library
    heat = [example.solve(me.comm, xp, 8, 12).sum() for xp in (me.library, example.numpy)]
    assert abs(heat[0] - heat[1]) < 1e-6, heat
    return "cupy and numpy agree"


@step(frameworks=BOTH, needs=["pytest"], is_slow=True)
def pytest_plugin(me):
    (me.folder / "test_leak.py").write_text(f"""
import {me.name} as library
options, kept = {{"device": "cuda"}} if library.__name__ == "torch" else {{}}, []
def test_tidy(rankmap_device): library.empty(1 << 28, dtype=library.uint8, **options)
def test_leak(rankmap_device): kept.append(library.empty(1 << 27, dtype=library.uint8, **options))
""")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # rankmap may be installed, or not
    said = output_of(sys.executable, "-m", "pytest", "-p", "rankmap._pytest_plugin", me.folder)
    assert "test_leak left 128.0 MiB held" in said and "test_tidy left" not in said
    return "it names the test that leaks, and no other"


@step(
    ranks=2,
    needs=["devito", "gcc"],
    env={"DEVITO_ARCH": "gcc", "DEVITO_LOGGING": "ERROR"},
    is_slow=True,
)
def devito(me):
    """Its arguments only, which need no offload compiler."""
    rankmap.devito.install()
    from devito import Eq, Grid, Operator, TimeFunction
    from devito.types import device_layer

    device, u = rankmap.bind(), TimeFunction(name="u", grid=Grid((16, 16)))
    operator = Operator(Eq(u.forward, u + 1), platform="nvidiaX", language="openmp")
    me.barrier()
    arguments = operator.arguments(time_M=1)
    share, free = arguments.nbytes_avail_mapper[device_layer], rankmap.memory().free
    me.barrier()
    assert arguments["deviceid"] == device.ordinal and 0.4 * free < share <= free / 2, share
    return f"a share of {share // MIB} of {free // MIB} MiB"
