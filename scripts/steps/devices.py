"""Which GPU is which, and a rank's place beside it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import rankmap
from rankmap import _vendors
from rankmap._core.text import cpu_list
from rankmap._node.cpus import online_threads
from rankmap._placement.process import PROCESS
from steps.rank import BOTH, MIB, SLACK, output_of, rankmap_command, step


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


@step(frameworks=BOTH, all_gpus=True, is_slow=True)
def identity(me):
    for device in rankmap.visible_devices():  # asked before CUDA has started
        rankmap.bind(device=device)
        assert me.current()[0] == device.ordinal and me.is_on(device), device
        gpu = me.library.cuda
        theirs = (gpu.runtime.memGetInfo() if me.name == "cupy" else gpu.mem_get_info())[0]
        gap = rankmap.memory().free - theirs
        assert abs(gap) <= SLACK, f"free differs by {gap} bytes"
    return f"UUIDs and ordinals agree; free differs by {gap} bytes"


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


@step(all_gpus=True)
def topology(me):
    """Each GPU's near cores against NVML's, and the plan against what a program then gets."""
    machine = PROCESS.state().machine
    gpus = machine.visible_gpus().gpus
    wiring = machine.topology(gpus)
    for gpu in gpus:
        ours, nvmls = wiring.site(gpu).cpus, machine.vendor().status(gpu).cpus
        # In a VM or a sandbox, NVML may name cores that aren't here.
        assert not ours or nvmls & online_threads() <= ours, (gpu, ours, nvmls)
    (planned,) = json.loads(rankmap_command("check", "--json", "--policy", "topology"))["ranks"]
    code = "import os; print(*os.sched_getaffinity(0))"
    cpus = rankmap_command("exec", "--policy", "topology", sys.executable, "-c", code).split()
    assert cpu_list(map(int, cpus)) == planned["cpus"], (cpus, planned)
    rankmap.bind(gpus="all")
    assert set(rankmap.nbytes_avail_mapper().devices) == set(rankmap.visible_devices())
    return f"cores {planned['cpus']}, port {planned['nic']}, {len(machine.links()) // 2} links"
