"""The steps of scripts/gpu-check. Each runs in fresh processes, and returns what it found.

Run alone, this file prints their table, and with a step's name it is one of its ranks.
"""

import argparse
import faulthandler
import io
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import rankmap
from rankmap import _frameworks, _vendors
from rankmap._core.records import CONTEXT, MARGIN
from rankmap._core.text import cpu_list
from rankmap._placement.process import PROCESS

ROOT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
STEPS = {}


def step(ranks=1, frameworks=(None,), needs=(), all_gpus=False, env=None):
    """`needs` names modules, programs, "mpirun" and "kernels". It sees one GPU, or `all_gpus`."""

    def register(function):
        facts = {"ranks": ranks, "all_gpus": all_gpus, "env": env or {}}
        STEPS[function.__name__] = function, frameworks, needs, facts
        return function

    return register


def output_of(*command, **options):
    """What a command prints. That is also this step's output, which a failure shows."""
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
    print(done.stdout, flush=True)
    assert done.returncode == 0, f"{command} ended with status {done.returncode}"
    return done.stdout


def rankmap_command(*words):
    return output_of(sys.executable, "-m", "rankmap", *words)


class Rank:
    """One process of a step. Without MPI, ranks wait for each other through files."""

    def __init__(self, options):
        self.comm, self.rank = None, int(os.environ.get("RANK", 0))
        self.folder, self.kernels, self._barriers = Path(options.folder), not options.no_kernels, 0
        self.name = options.framework
        self.library = self.name and import_module(self.name)
        if options.mpi:
            from mpi4py import MPI

            self.comm, self.rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
            assert self.comm.size == 2, f"the world has {self.comm.size} ranks"

    def barrier(self):
        self._barriers += 1
        (self.folder / f"{self._barriers}-{self.rank}").touch()
        while not (self.folder / f"{self._barriers}-{1 - self.rank}").exists():
            time.sleep(0.02)

    def empty(self, nbytes):
        if self.name == "cupy":
            return self.library.empty(nbytes, "uint8")
        return self.library.empty(nbytes, dtype=self.library.uint8, device="cuda")

    def current(self):
        """The framework's current device: its ordinal, and its UUID's bytes."""
        gpu = self.library.cuda
        ordinal = gpu.runtime.getDevice() if self.name == "cupy" else gpu.current_device()
        return ordinal, self.framework().uuid(ordinal)

    def framework(self):
        return next(each for each in _frameworks.imported() if each.name == self.name)

    def is_on(self, device):
        return _vendors.of(device.kind).is_uuid_of(self.current()[1], device._assignment.gpu)


BOTH = ("torch", "cupy")


@step(all_gpus=True)
def machine(me):
    device = rankmap.physical_device(require_gpu=True)
    (me.folder / "first-gpu").write_text(device.uuid if len(rankmap.visible_devices()) > 1 else "")
    return f"{device}, {PROCESS.state().machine.node().driver}"


@step(all_gpus=True)
def record(me):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # so that check starts no MPI
    command = [sys.executable, "-m", "rankmap.check", "--record", me.folder / "machine.json"]
    subprocess.run(command)  # what check finds wrong is a later step's business
    assert (me.folder / "machine.json").exists(), "the machine wasn't recorded"
    return "machine.json"


@step(all_gpus=True)
def nvidia_smi(me):
    query = "--query-gpu=index,uuid,pci.bus_id,memory.total,memory.free"
    text = output_of("nvidia-smi", query, "--format=csv,noheader,nounits")
    rows = {int(line.split(", ")[0]): line.split(", ")[1:] for line in text.splitlines()}
    for device in rankmap.visible_devices():
        uuid, bus, total, free = rows[device.physical_index]
        memory = rankmap.memory(device)
        assert device.pci_bus_id == bus or "N/A" in bus, (device.pci_bus_id, bus)
        if not device.uuid.startswith("MIG-") and total.isdigit():
            assert device.uuid == uuid, (device.uuid, uuid)
            assert abs(memory.total / MIB - int(total)) <= 1, (memory, total)
            assert abs(memory.free / MIB - int(free)) <= 16, (memory, free)
    rankmap.nbytes_avail_mapper()
    assert not _vendors.DEFAULT.has_started(), "a query started CUDA"
    return f"{device}, {memory}; CUDA not started"


@step(frameworks=BOTH, all_gpus=True)
def identity(me):
    for device in rankmap.visible_devices():  # asked before CUDA has started
        rankmap.bind(device=device)
        assert me.current()[0] == device.ordinal and me.is_on(device), device
        gpu = me.library.cuda
        theirs = (gpu.runtime.memGetInfo() if me.name == "cupy" else gpu.mem_get_info())[0]
        gap = rankmap.memory().free - theirs
        assert abs(gap) <= 16 * MIB, f"free differs by {gap} bytes"
    return f"UUIDs and ordinals agree; free differs by {gap} bytes"


@step(frameworks=BOTH)
def context(me):
    before = rankmap.memory().free
    rankmap.bind()
    opened = before - rankmap.memory().free
    if me.kernels:
        ones = me.library.ones((64, 64), **({"device": "cuda"} if me.name == "torch" else {}))
        float((ones @ ones).sum())
    assert opened <= CONTEXT, f"a context takes {opened / MIB:.0f} MiB, above the estimate"
    later = f", and {(before - rankmap.memory().free) / MIB:.0f} MiB after a matrix product"
    return f"{opened / MIB:.0f} MiB{later if me.kernels else ''}"


def largest_block_of(me):
    """Bisect to 2 MiB for the largest allocation that succeeds, and compare it with `free`."""
    rankmap.bind()
    free, share = rankmap.memory().free, rankmap.nbytes_avail_mapper()["device"]
    fits, fails = (free >> 21) - 512, (free >> 21) + 1  # a gap of 1 GiB fails the step anyway
    while fails - fits > 1:
        pages = (fits + fails) // 2
        try:
            me.empty(pages << 21)
            fits = pages
        except Exception as error:
            assert rankmap.is_oom(error), error
            fails = pages
        me.framework().empty_cache()
    gap = f"{(free - (fits << 21)) / MIB:.1f} MiB of the {free // MIB} MiB free can't be allocated"
    assert share <= fits << 21, f"{gap}, and the margin is {MARGIN // MIB} MiB"
    return gap


@step(frameworks=BOTH, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"})
def largest_block(me):
    return largest_block_of(me)


@step(frameworks=["torch"], env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
def largest_expandable_block(me):
    return largest_block_of(me)


@step(needs=["mpirun", "torch"])
def allocate(me):
    command = [os.environ["GPU_CHECK_MPIRUN"], "-n", 2, sys.executable, "-m", "rankmap.check"]
    title = output_of(*command, "--require-gpu", "--allocate").splitlines()[0]
    assert title.startswith("2 ranks") and "every GPU share allocated" in title
    return title


@step(ranks=2, frameworks=BOTH)
def shares_before_a_context(me):
    share = rankmap.nbytes_avail_mapper(me.comm)["device"]
    me.barrier()
    held = me.empty(share)
    me.barrier()
    return f"each holds {held.nbytes // MIB} MiB, and {rankmap.memory().free // MIB} MiB is left"


@step(ranks=2, frameworks=BOTH)
def asked_again(me):
    """Each rank in turn asks alone, uses most of its share, drops that and asks again."""
    rankmap.bind(me.comm)
    shares = []
    for turn in 0, 1, 0, 1:
        me.barrier()
        if turn == me.rank:
            avail = rankmap.nbytes_avail_mapper()
            shares.append(avail["device"])
            me.empty(shares[-1] * 9 // 10)
    me.barrier()
    said = " and then ".join(f"{nbytes // MIB} MiB" for nbytes in shares)
    if "errs low" in avail.explain():
        return f"{said}; the driver doesn't tell a process's own use here"
    assert 0.99 * shares[0] <= shares[1] <= 1.01 * shares[0], said
    return said


@step(ranks=2, frameworks=BOTH)
def limit_memory(me):
    rankmap.bind(me.comm, limit_memory=True)
    me.barrier()
    share = rankmap.nbytes_avail_mapper(me.comm)["device"]
    me.barrier()
    if me.rank == 0:
        try:
            me.empty(share * 3 // 2)
        except Exception as error:
            assert rankmap.is_oom(error), error
        else:
            raise AssertionError("the cap let a rank pass its share")
    me.barrier()
    held = me.empty(share if me.comm else share * 9 // 10)
    me.barrier()
    return f"the greedy rank failed, and both then held {held.nbytes // MIB} MiB"


@step(frameworks=BOTH, all_gpus=True)
def isolate(me):
    device = rankmap.bind(device=rankmap.visible_devices()[-1], isolate=True, pin_cpus=True)
    assert rankmap.visible_devices() == (device,)
    assert ThreadPoolExecutor().submit(me.is_on, device).result()
    me.empty(64 * MIB)
    assert rankmap.memory().cached == 64 * MIB, repr(rankmap.memory())
    return f"a new thread is on {device}; {len(os.sched_getaffinity(0))} cores"


@step(ranks=2, needs=["mpirun"], all_gpus=True)
def nearest(me):
    return rankmap.bind(me.comm, policy="nearest", pin_cpus=True).reason


@step(all_gpus=True)
def commands(me):
    ask = "import rankmap; print(rankmap.bind().uuid, len(rankmap.visible_devices()))"
    printed = rankmap_command("exec", "--pin-cpus", "--", sys.executable, "-c", ask)
    assert printed.split() == [rankmap.physical_device().uuid, "1"], printed
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # so that it needs no MPI
    return rankmap_command("check", "--require-gpu", "--allocate").splitlines()[0]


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


@step(frameworks=["torch"])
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


@step(frameworks=["torch"], all_gpus=True)
def torchrun(me):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    title = output_of(*command, "-m", "rankmap.check", "--allocate").splitlines()[0]
    assert title.startswith("2 ranks") and "every GPU share allocated" in title
    return title


@step(frameworks=["torch"], needs=["kernels"])
def search_with_adam(me):
    torch, nn, device = me.library, me.library.nn, rankmap.bind().to_torch()
    blocks = [[nn.Linear(128, 4096), nn.GELU(), nn.Linear(4096, 128)] for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
    adam = torch.optim.Adam(model.parameters())

    def train(size, steps=2):  # Adam's state is there only from the second step on
        for _ in range(steps):
            adam.zero_grad()
            loss = model(torch.randn(size, 128, device=device)).square().mean()
            loss.backward()
            adam.step()
        return loss.item()

    size = rankmap.max_batch_size(train, start=1024, max_size=1 << 24)
    loss = train(size, steps=3)
    assert loss == loss and size < 1 << 24, (loss, size)
    peak = torch.cuda.max_memory_allocated() / rankmap.memory().total
    return f"batch {size} trains; the search's peak was {peak:.0%} of the GPU"


@step(ranks=2, frameworks=BOTH)
def search(me):
    rankmap.bind(me.comm)
    me.barrier()
    share = rankmap.nbytes_avail_mapper(me.comm)["device"]
    me.barrier()
    unit = 16 * MIB
    found = rankmap.max_batch_size(lambda size: me.empty(size * unit).nbytes, me.comm)
    me.barrier()
    held = me.empty(found * unit)
    me.barrier()
    assert not me.comm or 0.9 * share <= held.nbytes <= share, (held.nbytes, share)
    return f"batch {found}, {held.nbytes / share:.0%} of a share"


@step(frameworks=BOTH)
def autobatch(me):
    def function(items):
        me.empty(len(items) * 256 * MIB)
        return items

    batch, items = rankmap.AutoBatch(), list(range(20_000))
    assert batch.map(function, items) == items
    return f"settled at {batch.size / 4:.1f} GiB"


@step(frameworks=BOTH)
def reserve(me):
    rankmap.bind()
    room, unit = rankmap.nbytes_avail_mapper()["device"] - 1024 * MIB, 16 * MIB
    found = rankmap.max_batch_size(lambda size: me.empty(size * unit).nbytes, reserve="1GiB")
    assert 0.9 * room <= found * unit <= room, (found * unit, room)
    return f"the batch takes {found * unit / room:.0%} of what the reserve leaves"


@step(frameworks=BOTH, needs=["kernels"])
def join_on_a_full_gpu(me):
    """The results fit the GPU, but not twice."""
    rankmap.bind()
    rest = me.empty(rankmap.nbytes_avail_mapper()["device"] - 1024 * MIB)

    def function(items):
        rows = me.empty(len(items) * MIB).reshape(-1, MIB)
        for row, item in zip(rows, items, strict=True):
            row[:] = item % 251
        return rows

    joined = rankmap.AutoBatch(64, max_size=64).map(function, list(range(700)))
    assert joined[:, -1].tolist() == [item % 251 for item in range(700)]
    return f"700 MiB joined on {joined.device}, beside {rest.nbytes // MIB} MiB"


@step(frameworks=["torch"], needs=["transformers", "accelerate", "kernels"])
def workload(me):
    """The need that `fit` gives against the peak of a real `generate`."""
    import transformers

    torch, device, ratios = me.library, rankmap.bind().to_torch(), []
    common = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 3}
    common |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 8000}
    kinds = {"llama": {}, "mistral": {"sliding_window": 1024}}
    for kind, own in (kinds | {"deepseek_v3": {"num_key_value_heads": 16}}).items():
        config = transformers.AutoConfig.for_model(kind, dtype="bfloat16", **common | own)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(me.folder / kind)
        options = "--json", "--context", 4096, "--batch", 4
        needed = json.loads(rankmap_command("fit", me.folder / kind, *options))["needed"]
        prompt = torch.ones(4, 4094, dtype=torch.long, device=device)
        torch.cuda.reset_peak_memory_stats()
        model.to(device).generate(prompt, min_new_tokens=2, max_new_tokens=2)
        ratios.append(needed / torch.cuda.max_memory_allocated())
        assert 0.9 <= ratios[-1] <= 2, (kind, ratios)
    return "need / peak for grouped, windowed and latent attention: " + ", ".join(
        f"{ratio:.2f}" for ratio in ratios
    )


def small_llama():
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    tokens = torch.tensor([[1, 2, 3]])
    return model, tokens, model(tokens).logits


@step(frameworks=["torch"], needs=["transformers", "accelerate"], all_gpus=True)
def placement(me):
    model, tokens, expected = small_llama()
    model.save_pretrained(me.folder)
    plan = rankmap.models.plan_placement(me.folder)
    loaded = type(model).from_pretrained(me.folder, **plan.kwargs)
    assert loaded.device == plan.devices[0].to_torch()
    if me.kernels:
        logits = loaded(tokens.to(loaded.device)).logits.cpu()
        me.library.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    return plan.reason


@step(2, ["torch"], ["mpirun", "transformers", "kernels"], all_gpus=True)
def shard(me):
    model, tokens, expected = small_llama()
    device = rankmap.bind(me.comm).to_torch()
    logits = rankmap.models.shard(model.to(device), me.comm)(tokens.to(device)).logits.cpu()
    logits.sum().backward()
    me.library.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    return f"the logits agree over {me.library.distributed.get_backend()}"


@step(2, ["cupy"], ["mpirun", "kernels"])
def stencil(me):
    sys.path.insert(0, str(ROOT / "examples"))
    example = import_module("stencil")
    assert example.array_library(me.comm) is me.library
    heat = [example.solve(me.comm, xp, 8, 12).sum() for xp in (me.library, example.numpy)]
    assert abs(heat[0] - heat[1]) < 1e-6, heat
    return "cupy and numpy agree"


@step(all_gpus=True)
def topology(me):
    """Each GPU's near cores against NVML's, and the plan against what a program then gets."""
    machine = PROCESS.state().machine
    gpus = machine.visible_gpus().gpus
    wiring = machine.topology(gpus)
    for gpu in gpus:
        ours, nvmls = wiring.site(gpu).cpus, machine.vendor().status(gpu).cpus
        assert not (ours and nvmls) or nvmls <= ours, (gpu, ours, nvmls)
    (planned,) = json.loads(rankmap_command("check", "--json", "--policy", "topology"))["ranks"]
    code = "import os; print(*os.sched_getaffinity(0))"
    cpus = rankmap_command("exec", "--policy", "topology", sys.executable, "-c", code).split()
    assert cpu_list(map(int, cpus)) == planned["cpus"], (cpus, planned)
    rankmap.bind(gpus="all")
    assert set(rankmap.nbytes_avail_mapper().devices) == set(rankmap.visible_devices())
    return f"cores {planned['cpus']}, port {planned['nic']}, {len(machine.links()) // 2} links"


@step(frameworks=BOTH)
def watch(me):
    """The report of a true failure, and the log's figures against the framework's."""
    logs, said = me.folder / f"logs-{me.name}", io.StringIO()
    with suppress(Exception), redirect_stderr(said), rankmap.watch(log=logs):
        rankmap.bind()
        held = me.empty(1024 * MIB)
        time.sleep(1.5)
        me.empty(rankmap.memory().total)
    print(said.getvalue())
    assert "a smaller problem" in said.getvalue()
    (logged,) = json.loads(rankmap_command("report", logs, "--json"))["ranks"]
    assert logged["out_of_memory"] and logged["uuid"] == rankmap.physical_device().uuid
    if (peak := logged["peak"]["device"]) is None:
        return "the driver doesn't tell a process's own use here"
    assert held.nbytes <= peak <= held.nbytes + CONTEXT, peak
    return f"a peak of {peak // MIB} MiB for 1024 MiB and a context"


@step(ranks=2, frameworks=BOTH, needs=["mpirun"])
def split(me):
    rankmap.bind(me.comm)
    count = rankmap.nbytes_avail_mapper(me.comm).sum["device"] // MIB - 2
    held = me.empty(len(rankmap.split(count, MIB, me.comm)) * MIB)
    me.barrier()
    return f"rank 0 holds {held.nbytes // MIB} of {count} MiB"


@step(frameworks=BOTH)
def claims(me):
    """Another process's budget, before and after a claim is spent."""
    ask = sys.executable, "-c", "import rankmap; print(rankmap.nbytes_avail_mapper()['device'])"
    before = int(output_of(*ask))
    rankmap.bind(policy="freest", need="2GiB")
    claimed = int(output_of(*ask))
    held = me.empty(2048 * MIB)
    spent = int(output_of(*ask))
    assert 2048 * MIB <= before - claimed <= 2064 * MIB + CONTEXT, (before, claimed)
    assert spent <= claimed + 2 * MIB, (claimed, spent)
    if claimed - spent > held.nbytes // 2:
        return "the driver doesn't tell a process's own use here, so spent bytes count twice"
    return f"a claim of 2048 MiB takes {(before - spent) // MIB} MiB off another's budget"


def jax_on_its_share(share, exact):
    """Fill nine tenths of the share with three arrays, and show that JAX refuses a fifth more."""
    import jax

    blocks = [jax.numpy.zeros(share * 3 // 40, "float32") for _ in range(3)]
    square = jax.numpy.ones((1024, 1024))
    (square @ square).block_until_ready()  # cuBLAS must find room beside the pool
    assert jax.block_until_ready(blocks)[0].devices() == {rankmap.physical_device().to_jax()}
    limit = blocks[0].device.memory_stats()["bytes_limit"]
    assert share <= limit <= share + (2 * MIB if exact else CONTEXT), (limit, share)
    try:
        jax.numpy.zeros(share // 5, "uint8").block_until_ready()
    except Exception as error:
        assert rankmap.is_oom(error), error
        return blocks, f"a pool of {limit // MIB} MiB for a share of {share // MIB}"
    raise AssertionError("JAX allocated past its share")


@step(ranks=2, frameworks=["jax"], needs=["jax_plugins", "kernels"])
def jax_shares(me):
    for name in "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
        os.environ.pop(name, None)
    rankmap.bind(me.comm, limit_memory=True)
    me.barrier()
    share = rankmap.nbytes_avail_mapper(me.comm)["device"]
    me.barrier()
    held, said = jax_on_its_share(share, exact=me.comm is not None)
    me.barrier()
    return f"{said}, with {len(held)} large arrays on each rank"


@step(frameworks=BOTH)
def exported_caps(me):
    """The framework keeps to what `exec --limit-memory` gives one of two ranks."""
    code = f"""
import os, rankmap, {me.name} as library
share = int(os.environ["RANKMAP_DEVICE_BYTES"])
options = {{"device": "cuda"}} if library.__name__ == "torch" else {{}}
held = library.empty(share * 97 // 100, dtype=library.uint8, **options)
try:
    library.empty(share // 20, dtype=library.uint8, **options)
except Exception as error:
    print(rankmap.is_oom(error) and share >> 20)
"""
    if me.name == "torch" and me.library.__version__ < "2.10":
        return "this torch reads no cap from the environment"
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    said = rankmap_command("exec", "--limit-memory", "--", sys.executable, "-c", code).strip()
    assert said.isdecimal(), f"{me.name} allocated past its share"
    return f"held to {said} MiB"


@step(frameworks=BOTH, needs=["pytest"])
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


@step(ranks=2, needs=["devito", "gcc"], env={"DEVITO_ARCH": "gcc", "DEVITO_LOGGING": "ERROR"})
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


def table():
    """Each run of a step, with the modules that it needs and this Python lacks."""
    for name, (_, frameworks, needs, facts) in STEPS.items():
        for framework in frameworks:
            wanted = filter(None, [framework, *needs])
            lacking = [
                each
                for each in wanted
                if each in ("mpirun", "kernels") or not (find_spec(each) or shutil.which(each))
            ]
            yield {"name": name, "framework": framework, "needs": lacking, **facts}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("step", nargs="?")
    parser.add_argument("--folder")
    parser.add_argument("--framework")
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--mpi", action="store_true")
    parser.add_argument("--no-kernels", action="store_true")
    options = parser.parse_args()
    if not options.step:
        return print(json.dumps(list(table())))
    faulthandler.dump_traceback_later(options.seconds, exit=True)  # shows where a step hangs
    try:
        me = Rank(options)
        said = STEPS[options.step][0](me)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # MPI_Finalize would wait for a rank that is waiting for this one
    if me.rank == 0:
        (me.folder / "said").write_text(said)


if __name__ == "__main__":
    main()
