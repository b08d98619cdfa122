import os
import shutil

import pytest

from tests.driver.hardware import GIB, MIB, AmdGpu, host_files, numa_files

EIGHT = [AmdGpu(0xA0 + n, bus) for n, bus in enumerate([99, 67, 3, 39, 227, 195, 131, 163])]
LIST = """
    devices = rankmap.visible_devices()
    report([[d.physical_index, d.uuid, round(rankmap.memory(d).free / GIB)] for d in devices])
"""


def test_the_order_is_the_topologys_and_not_the_buss(cluster):
    code = "report([[d.kind, d.name, d.uuid, d.pci_bus_id] for d in rankmap.visible_devices()])"
    assert cluster.amd(*EIGHT).python(code) == [
        ["rocm", "AMD gfx90a", f"GPU-{gpu.unique_id:016x}", f"00000000:{gpu.bus:02X}:00.0"]
        for gpu in EIGHT
    ]


@pytest.mark.any_mpi
def test_two_masks_apply_in_turn_and_ranks_divide_a_gpu(cluster):
    code = """
        avail = rankmap.nbytes_avail_mapper(comm)
        report([rankmap.physical_device(comm).physical_index, avail["device"]])
    """
    env = {"ROCR_VISIBLE_DEVICES": "0,3,4,7", "HIP_VISIBLE_DEVICES": "0,1"}
    free = 64 * GIB - 48 * MIB  # less KFD's reserve
    half, whole = free // 2 - 640 * MIB, free - 640 * MIB
    assert cluster.amd(*EIGHT).job(3, code, env=env) == [[0, half], [3, whole], [0, half]]


def test_masks_that_cancel_out(cluster):
    env = {"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}
    error = cluster.amd(*EIGHT).python("report(failure(rankmap.physical_device))", **env)
    assert error.startswith("NoDeviceError")
    assert all(f"{name}=1" in error for name in env)


def test_partitions_are_distinct_devices_with_their_own_memory(cluster):
    parts = [AmdGpu(7, 10, n, total=48 * GIB, used=n * GIB, drm=False, kfd=True) for n in range(4)]
    seen = cluster.amd(*parts).python(LIST)
    assert len({uuid for _, uuid, _ in seen}) == 4
    assert [free for _, _, free in seen] == [48, 47, 46, 45]


def test_cards_whose_id_is_0_are_distinct(cluster):
    assert len({uuid for _, uuid, _ in cluster.amd(AmdGpu(0, 1), AmdGpu(0, 2)).python(LIST)}) == 2


def test_masks_count_only_the_render_devices_that_the_job_may_open(cluster):
    cluster.amd(AmdGpu(1, 1, can_open=False), AmdGpu(2, 2), AmdGpu(3, 3, used=GIB))
    assert cluster.python(LIST, ROCR_VISIBLE_DEVICES="1") == [[2, f"GPU-{3:016x}", 63]]


def test_the_cores_near_a_gpu_come_from_its_cpu_list(cluster):
    core = max(os.sched_getaffinity(0))
    near = {"/sys/class/drm/renderD128/device/local_cpulist": f"{core}-{core},9000-9007"}
    code = "rankmap.bind(pin_cpus=True); report(sorted(os.sched_getaffinity(0)))"
    assert cluster.amd(AmdGpu(1, 1)).files(near).python(code) == [core]


def test_isolate_counts_only_the_render_devices_that_the_job_may_open(cluster):
    code = """
        rankmap.bind(isolate=True)
        report([device.physical_index for device in rankmap.visible_devices()])
    """
    cluster.amd(AmdGpu(1, 1, can_open=False), AmdGpu(2, 2), AmdGpu(3, 3))
    assert cluster.python(code) == [1]


def test_a_job_that_may_open_none(cluster):
    error = cluster.amd(AmdGpu(1, 1, can_open=False)).python("report(failure(rankmap.memory))")
    assert error.startswith("NoDeviceError")
    assert "render group" in error


def test_a_card_with_no_memory_files(cluster):
    error = cluster.amd(AmdGpu(1, 1, drm=False)).python("report(failure(rankmap.memory))")
    assert error.startswith("MemoryQueryError")
    assert "mem_info_vram_total" in error


@pytest.mark.parametrize(("mappable", "free"), [(None, 64), (16, 16)])
def test_an_apu_shares_the_hosts_memory(cluster, mappable, free):
    cluster.amd(AmdGpu(0, 1, total=GIB // 2, target=110501))
    if mappable:
        gtt = "/sys/class/drm/renderD128/device/mem_info_gtt"
        cluster.files({f"{gtt}_total": mappable * GIB, f"{gtt}_used": 0})
    code = (
        "b = rankmap.nbytes_avail_mapper(); report([rankmap.memory().free, b['device'], b.unified])"
    )
    assert cluster.python(code) == [free * GIB, free * GIB - 640 * MIB, True]


BUDGET = """
    avail = rankmap.nbytes_avail_mapper()
    report([round(rankmap.memory().free / GIB, 1), avail["host"] // GIB, avail.unified])
"""


def mi300a(bus, function=0, **facts):
    return AmdGpu(bus, bus, function, 0, target=90402, device_id=0x74A0, gtt=384 * GIB, **facts)


@pytest.mark.parametrize(
    ("gpus", "free"),
    [
        ([mi300a(n + 1) for n in range(4)], 96),
        ([mi300a(n + 1, bank=96 * GIB, kfd=True, gtt_used=10 * GIB) for n in range(4)], 86),
        ([mi300a(n + 1, bank=128 * GIB) for n in range(4)], 96),
        ([mi300a(1)], 96),
        ([mi300a(n + 1, part) for n in range(4) for part in range(3)], 32),
    ],
    ids=["no banks", "in use", "banks above the limit", "one granted", "partitioned"],
)
def test_an_mi300a_has_its_part_of_the_nodes_gtt(cluster, gpus, free):
    cluster.amd(*gpus).files(host_files(120 * GIB) | numa_files(*[("0", 128, 128)] * 4))
    assert cluster.python(BUDGET) == [free, free - 1, True]


@pytest.mark.parametrize(
    ("vram", "gtt", "bank", "expected"),
    [
        (96, 16, 0, [96, 29, False]),
        (96, 16, 96, [96, 29, False]),
        (96, 16, 16, [16, 15, True]),
        (1, 24, 24, [24, 23, True]),
        (1, 24, 16, [16, 15, True]),
        (1, 16, 1, [1, 29, False]),
    ],
)
def test_an_apu_reads_the_pool_that_it_allocates_from(cluster, vram, gtt, bank, expected):
    apu = AmdGpu(0, 1, total=vram * GIB, target=110501, gtt=gtt * GIB, bank=bank * GIB)
    assert cluster.amd(apu).files(host_files(29 * GIB)).python(BUDGET) == expected


@pytest.mark.parametrize(("bank", "gib"), [(192, 46), (48, 43), (0, 43)])
def test_a_cards_partitions_never_promise_more_than_the_card_has(cluster, bank, gib):
    card = {"total": 192 * GIB, "used": 4 * GIB, "bank": bank * GIB}
    cluster.amd(*(AmdGpu(7, 10, n, drm=n == 0, **card) for n in range(4)))
    code = "report([rankmap.nbytes_avail_mapper(c)['device'] // GIB for c in (comm, None)])"
    assert cluster.job(4, code) == [[gib, gib]] * 4
    assert cluster.check("--record", "m.json").returncode == 0
    ranks = cluster.report("--simulate", "m.json", "--ranks", 4)[1]["ranks"]
    assert [rank["budget"]["device"] // GIB for rank in ranks] == [gib] * 4


def test_a_partition_whose_siblings_are_hidden_is_not_the_whole_card(cluster):
    cluster.amd(AmdGpu(7, 10, total=192 * GIB, bank=48 * GIB))
    assert cluster.python("report(rankmap.memory().total // GIB)") == 48


RYZEN = AmdGpu(0, 2, total=GIB // 2, target=100306, gtt=64 * GIB)
RADEON = AmdGpu(9, 1, total=32 * GIB, target=110000)


@pytest.mark.parametrize(
    ("gpus", "mask", "expected", "warned"),
    [
        ([RADEON, RYZEN], "0,1", 0, []),
        ([RYZEN, RADEON], "0,1", 1, []),
        ([RADEON, RYZEN], "1", 1, [[0, 1]]),
        ([RYZEN], "0", 0, []),
    ],
)
def test_ranks_get_an_integrated_gpu_only_if_they_see_no_card(
    cluster, gpus, mask, expected, warned
):
    env = {"ROCR_VISIBLE_DEVICES": mask}
    live = cluster.amd(*gpus).report("--record", "m.json", ranks=2, env=env)
    for _, document in (live, cluster.report("--simulate", "m.json", "--ranks", 2, env=env)):
        assert [rank["device"]["physical_index"] for rank in document["ranks"]] == [expected] * 2
        found = [f for f in document["findings"] if f["code"] in ("integrated-gpu", "idle-gpu")]
        assert [f["ranks"] for f in found if f["code"] == "integrated-gpu"] == warned
        assert warned or not found


@pytest.mark.parametrize(
    "options",
    [{"policy": name} for name in ("cyclic", "block", "nearest", "topology", "freest")]
    + [{"gpus": "all"}, {"isolate": True}],
    ids=str,
)
def test_every_policy_passes_over_an_integrated_gpu(cluster, options):
    code = f"""
        early = rankmap.nbytes_avail_mapper().sharers["device"]
        rankmap.bind(comm, **{options})
        own = [each.physical_index for each in rankmap.own_devices()]
        report([own, early, rankmap.nbytes_avail_mapper().sharers["device"]])
    """
    results = cluster.amd(RYZEN, RADEON, AmdGpu(8, 3, target=110000)).job(4, code)
    assert {gpu for own, *_ in results for gpu in own} == {1, 2}
    assert [early for _, early, _ in results] == [2] * 4


@pytest.mark.torch
def test_a_model_goes_to_the_card_while_it_fits_there(cluster):
    code = """
        import torch
        def homes(gib, comm=comm):
            layers = [torch.nn.Linear(1 << 14, 1 << 14, device="meta") for _ in range(gib)]
            plan = rankmap.models.plan_placement(torch.nn.Sequential(*layers), comm, overhead=1)
            return [device.physical_index for device in plan.devices]
        assert homes(4, None) == [1] and failure(homes, 55).startswith("DoesNotFitError")
        report([homes(4), homes(20)])
    """
    assert cluster.amd(RYZEN, RADEON).job(2, code) == [[[1], [0]], [[1], [1]]]


def test_a_name_that_is_not_utf_8(cluster):
    cluster.amd(RADEON).files({"/sys/class/drm/renderD128/device/product_name": "R\udcae"})
    assert cluster.python("report(str(rankmap.physical_device()).isprintable())")


@pytest.mark.parametrize(("last", "gib"), [(48 * GIB, 10), (48 * GIB - 16 * MIB, 45)])
def test_partitions_that_only_kfd_describes(cluster, last, gib):
    banks = enumerate([48 * GIB] * 3 + [last])
    cluster.amd(*(AmdGpu(7, 10, n, size, 2 * GIB, drm=False, kfd=True) for n, size in banks))
    assert cluster.job(4, "report(rankmap.nbytes_avail_mapper(comm)['device'] // GIB)") == [gib] * 4


def test_partitions_that_each_see_only_themselves_still_share_the_card(cluster):
    cluster.amd(*(AmdGpu(7, 10, n, bank=64 * GIB, drm=not n) for n in range(2)))
    card = "/sys/bus/pci/devices/0000:0a:00.0/mem_info_vram"
    cluster.files({f"{card}_total": 64 * GIB, f"{card}_used": 0})
    for rank in range(2):
        root = shutil.copytree(cluster.folder / "root", cluster.folder / f"root{rank}")
        (root / f"sys/class/kfd/kfd/topology/nodes/{3 - rank}/properties").write_text("")
    code = "report(rankmap.nbytes_avail_mapper(comm)['device'] // GIB)"
    assert cluster.job(2, code, before="os.environ['STANDIN_ROOT'] += str(rank)") == [31, 31]
