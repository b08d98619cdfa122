"""Reading the topology: live, from hwloc's XML, and from a recording. `lstopo` is the oracle."""

import json
import os
import shutil
import subprocess

import pytest

import rankmap
from rankmap._node import cpus, loading, machine_file
from rankmap.testing import simulate
from tests.cluster import ROOT
from tests.driver.hardware import GIB, AmdGpu, write_tree
from tests.driver.nodes import (
    AMD_GPU,
    CONSOLE,
    ETHERNET,
    GPU,
    INFINIBAND,
    SLINGSHOT,
    Board,
    Device,
    cpus_in,
    cpuset_files,
    with_a_port_each,
)

LSTOPO = shutil.which("lstopo-no-graphics")
needs_lstopo = pytest.mark.skipif(not LSTOPO, reason="hwloc's lstopo isn't installed")
BOARDS = {
    "reversed": with_a_port_each([3, 2, 1, 0], sockets=1, numa_nodes=4),
    "power": with_a_port_each([0, 0, 1, 1], threads=4, siblings_adjacent=True),
    "odd": Board(
        numa_nodes=2,
        cores=3,
        threads=1,
        devices=(
            Device(CONSOLE, 0, 0x00, 0x02),
            Device(GPU, 1, 0x20, 0x21),
            Device(ETHERNET, 1, 0x20, 0x22, "mlx5_0"),
            Device(INFINIBAND, 0, 0x30, 0x31, "mlx5_1"),
            Device(GPU, 3, 0x80, 0x83),
            Device(INFINIBAND, 3, 0x90, 0x91, "mlx5_10"),
        ),
    ),
}


def lstopo(path, *options, root=None):
    env = {"HWLOC_FSROOT": str(root), "HWLOC_COMPONENTS": "-x86,-pci"} if root else {}
    command = [LSTOPO, "--of", "xml", "--force", *options, path]
    subprocess.run(command, env=os.environ | env, check=True, timeout=60)
    return path


def outline(path):
    recording = loading.load(path)
    topology = recording.topology
    return {
        "cores": topology.cores,
        "gpus": [(gpu.pci_bus_id, topology.site(gpu).cpus) for gpu in recording.node.gpus],
        "ports": [(port.name, port.handle, port.site.cpus) for port in topology.ports],
    }


def plan(cluster, machine, ranks, *options):
    arguments = "--simulate", machine, "--ranks", ranks, "--policy", "topology", *options
    status, document = cluster.report(*arguments)
    assert status == 0, document
    return [(r["device"]["physical_index"], r["cpus"], r["nic"]) for r in document["ranks"]]


@needs_lstopo
def test_this_machine_reads_as_lstopo_reads_it(tmp_path):
    theirs = loading.load(lstopo(tmp_path / "node.xml", "--disallowed")).topology
    ours = cpus.cores_and_cpuset(None)
    assert (ours.cores, ours.cpuset) == (theirs.cores, theirs.cpuset)


@needs_lstopo
@pytest.mark.parametrize("name", BOARDS)
def test_a_generated_tree_reads_as_lstopo_reads_it(cluster, name):
    cluster.board(BOARDS[name]).check("--record", "live.json")
    live = cluster.folder / "live.json"
    xml = lstopo(cluster.folder / "node.xml", root=cluster.folder / "root")
    assert len(outline(live)["gpus"]) > 1
    assert outline(xml) == outline(live)
    assert plan(cluster, xml, 5) == plan(cluster, live, 5)
    for options in (["--export-xml-flags", "1"], ["--no-bridges"], ["--whole-io"], ["--no-caches"]):
        assert outline(lstopo(xml, *options, root=cluster.folder / "root")) == outline(live)


def test_ethernet_and_ports_that_are_down_are_not_the_fabric(cluster):
    down = Device(INFINIBAND, 1, 0x20, 0x23, "mlx5_2", is_up=False)
    cluster.board(Board(2, 2, 3, 1, (*BOARDS["odd"].devices, down))).check("--record", "live.json")
    assert plan(cluster, "live.json", 2) == [(0, "3-5", "mlx5_1"), (1, "9-11", "mlx5_10")]


def test_ethernet_is_the_fabric_where_there_is_no_other(cluster):
    cluster.board(Board(2, 2, 3, 1, BOARDS["odd"].devices[:3]))
    assert cluster.report("--policy", "topology")[1]["ranks"][0]["nic"] == "mlx5_0"


def frontier(cluster):
    """The kernel knows only each device's NUMA node."""
    roots, nodes = range(0xC0, 0xE0, 4), [3, 3, 1, 1, 0, 0, 2, 2]
    devices = []
    for n, (root, numa) in enumerate(zip(roots, nodes, strict=True)):
        devices.append(Device(AMD_GPU, numa, root, root + 1 + n % 2))
        devices += [Device(SLINGSHOT, numa, root, root + 1, f"cxi{n // 2}")] * (n % 2)
    board = Board(1, 4, 16, 2, tuple(devices), name="HPE CRAY EX235A")
    usable = board.threads_of(*(core for core in range(64) if core % 8))
    gpus = (AmdGpu(each.bus, each.bus) for each in devices if each.model == AMD_GPU)
    return cluster.board(board, usable).amd(*gpus).files(cpuset_files("job", {"job": usable}))


def test_frontiers_wiring_and_reserved_cores(cluster):
    frontier(cluster).check("--record", "live.json")
    assert plan(cluster, "live.json", 8) == [
        (gpu, f"{8 * n + 1}-{8 * n + 7},{8 * n + 65}-{8 * n + 71}", f"cxi{gpu // 2}")
        for n, gpu in enumerate([4, 5, 2, 3, 6, 7, 0, 1])
    ]
    (far,) = [
        f
        for f in cluster.report(env={"STANDIN_PINNED": "57-63"})[1]["findings"]
        if f["code"] == "far-gpu"
    ]
    assert "near cores 48-55, 112-119" in far["message"]


def test_amds_links(cluster):
    cluster.amd(*(AmdGpu(n + 1, n + 1) for n in range(4)))
    for one, other, speed in (2, 5, 200_000), (3, 4, 200_000), (2, 3, 50_000), (4, 5, 50_000):
        link = f"/sys/class/kfd/kfd/topology/nodes/{one}/io_links/{other}/properties"
        cluster.files({link: f"type 11\nnode_to {other}\nweight 15\nmax_bandwidth {speed}"})
    ranks = cluster.report("--gpus", 2, ranks=2)[1]["ranks"]
    assert [[gpu["physical_index"] for gpu in each["devices"]] for each in ranks] == [
        [0, 3],
        [1, 2],
    ]


@pytest.mark.parametrize("down", [0, 32], ids=["the first links", "the last of 36"])
def test_nvlinks_are_read_and_recorded(cluster, down):
    ends = enumerate(["1d1d001b", "1c1c1a", "1b1b", "1a1a"])
    cluster.nvidia(4, **{f"nvlinks{gpu}": "00" * down + buses for gpu, buses in ends})
    live = cluster.report("--gpus", "all", "--record", "live.json", ranks=2)[1]
    replay = cluster.report("--gpus", "all", "--simulate", "live.json", "--ranks", 2)[1]
    for document in (live, replay):
        gpus = [[gpu["physical_index"] for gpu in each["devices"]] for each in document["ranks"]]
        assert gpus == [[0, 3], [1, 2]]


def xml(devices="", version="2.0", tail="", memory=8 * GIB):
    cores = "".join(
        f'<object type="Core" cpuset="{1 << n:#x}"><object type="PU" os_index="{n}"/></object>'
        for n in range(4)
    )
    return (
        f'<?xml version="1.0"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n'
        f'<topology version="{version}"><object type="Machine" cpuset="0x0000000f">'
        f'<object type="NUMANode" os_index="0" cpuset="0x0000000f" local_memory="{memory}"/>'
        f"{cores}{devices}</object>{tail}</topology>"
    )


def card(bus, *inside, ids="0302 [10de:2335]"):
    place = f'gp_index="{bus}" pci_busid="0000:{bus:02x}:00.0" pci_type="{ids} [0000:0000] a1"'
    return f'<object type="PCIDev" {place}>{"".join(inside)}</object>'


def os_device(name, index=0, kind=1, **info):
    facts = "".join(f'<info name="{key}" value="{value}"/>' for key, value in info.items())
    identity = f'gp_index="{index}" name="{name}" osdev_type="{kind}"'
    return f'<object type="OSDev" {identity}>{facts}</object>'


@pytest.fixture
def saved(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "node.xml").write_text(text, encoding)
        return tmp_path / "node.xml"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("version", "size"), [("2.0", "1048576"), ("3.0", "1048576KiB")])
def test_identity_order_and_memory_from_a_vendors_build(saved, version, size, encoding):
    uuids = [f"GPU-{n}{'0' * 7}-0000-0000-0000-000000000000" for n in "ab"]
    cards = (
        card(
            n + 1,
            os_device(f"cuda{1 - n}", GPUModel="H200 \xe9", CUDAGlobalMemorySize=size),
            os_device(f"opencl0d{n}"),
            os_device(f"nvml{n}", NVIDIAUUID=uuids[n]),
        )
        for n in range(2)
    )
    with simulate(saved(xml("".join(cards), version), encoding)):
        devices = rankmap.visible_devices()
        assert [(d.physical_index, d.uuid) for d in devices] == [(1, uuids[1]), (0, uuids[0])]
        assert (devices[0].name, devices[0].pci_bus_id) == ("H200 \xe9", "00000000:02:00.0")
        assert rankmap.memory().total == GIB
        assert rankmap.nbytes_avail_mapper()["host"] == 8 * GIB


def test_partitions_display_chips_and_slingshot(cluster, saved):
    parts = (os_device(f"rsmi{n}", AMDUUID="ab" * 8, RSMIVRAMSize=1 << 22) for n in range(2))
    devices = card(1, ids="0300 [1002:515e]") + card(2, *parts, ids="1200 [1002:74a1]")
    path = saved(xml(devices + card(3, os_device("hsn0", kind=2), ids="0200 [17db:0501]")))
    assert plan(cluster, path, 2) == [(0, "0-1", "hsn0"), (1, "2-3", "hsn0")]


def test_links_through_switches(saved):
    devices = "".join(card(n + 1, os_device(f"nvml{n}", 10 + n)) for n in range(4))
    devices += card(8, ids="0680 [10de:1ac2]") + card(9, ids="0680 [10de:1ac2]")
    ends = {(0, 4), (3, 4)}
    values = (25000 * ((a, b) in ends or (b, a) in ends) for a in range(6) for b in range(6))
    matrix = (
        '<distances2hetero name="NVLinkBandwidth"><indexes>OSDev:10 OSDev:11 OSDev:12 </indexes>'
        "<indexes>OSDev:13 PCIDev:8 PCIDev:9 </indexes>"
        f"<u64values>{' '.join(map(str, values))} </u64values></distances2hetero>"
    )
    with simulate(saved(xml(devices, "3.0", matrix))):
        rankmap.bind(gpus=2)
        assert [device.physical_index for device in rankmap.own_devices()] == [0, 3]


@pytest.mark.parametrize("memory", [0, 8 * GIB])
@pytest.mark.parametrize("how", ["preview", "job", "recorded"])
def test_with_no_memory_sizes_the_plan_is_still_shown(cluster, saved, how, memory):
    path = saved(xml(card(1) + card(2), memory=memory))
    if how == "recorded":
        cluster.check("--simulate", path, "--record", path := "again.json")
    options = {"ranks": 2} if how == "job" else {}
    arguments = ["--policy", "topology", "--strict", *(() if options else ("--ranks", 2))]
    status, document = cluster.report(*arguments, env={"RANKMAP_SIMULATE": str(path)}, **options)
    assert status == 0
    assert [cpus_in(each["cpus"]) for each in document["ranks"]] == [{0, 1}, {2, 3}]
    assert {(r["budget"]["device"], r["budget"]["host"]) for r in document["ranks"]} == {
        (None, memory // 2 or None)
    }
    assert "unknown-memory" in [each["code"] for each in document["findings"]]
    with simulate(cluster.folder / path), pytest.raises(rankmap.MemoryQueryError):
        rankmap.nbytes_avail_mapper()


BOMB = '<!DOCTYPE topology [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]><topology>&b;</topology>'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lambda: xml(card(1))[:-30], "cut short"),
        (lambda: xml().replace("</object>", "</thing>", 1), "not well-formed"),
        (lambda: "<svg>" + "<g/>" * 10_000_000, "not hwloc's: it starts with 'svg'"),
        (lambda: "<topology/>", "not hwloc's: it has no objects"),
        (lambda: '<topology><object type="Machine"/></topology>', "no PU objects"),
        (lambda: "<topology>" + "<object>" * 1_000_000, "200 levels"),
        (lambda: "<topology>" + "<a/>" * 10_000_000, "500,000 elements"),
        (lambda: xml() + " " * (64 << 20), "64 MiB"),
        (lambda: BOMB, "entities"),
        (lambda: BOMB.replace('"aaaa"', 'SYSTEM "other.xml"'), "entities"),
        (lambda: xml(tail="&outside;"), "entities"),
        (lambda: '<!DOCTYPE topology [<!ATTLIST a b CDATA "c">]><topology/>', "attributes"),
        (lambda: xml('<object type="NUMANode" cpuset="0xf...f"/>' * 6000), "1024 NUMA nodes"),
        (lambda: "warning\n" + xml(), "not JSON, nor hwloc's XML"),
        (lambda: xml(version="4.0"), "format is 4"),
        (lambda: xml().replace("0x0000000f", "0xzz"), "'0xzz', not a bitmap"),
        (lambda: xml().replace('os_index="3"', 'os_index="2"'), "repeated"),
        (lambda: xml().replace('os_index="3"', 'os_index="-1"'), "'-1', not a whole number"),
        (lambda: xml(card(1, os_device("cuda0", CUDAGlobalMemorySize="x"))), "MemorySize"),
    ],
)
def test_bad_xml(saved, text, cause):
    with pytest.raises(ValueError, match=cause), simulate(saved(text())):
        pass


def test_nothing_that_a_file_refers_to_is_opened(saved, tmp_path):
    os.mkfifo(tmp_path / "pipe")  # opening it would wait for ever
    with simulate(saved(xml(card(1)).replace("hwloc2.dtd", str(tmp_path / "pipe")))):
        assert len(rankmap.visible_devices()) == 1


def test_a_recording_keeps_all_of_the_topology(cluster, tmp_path):
    cluster.board(BOARDS["power"], nvlinks0="2121", nvlinks1="1111").check("--record", "live.json")
    first = loading.load(tmp_path / "live.json")
    machine_file.save(first, str(tmp_path / "again.json"))
    assert loading.load(tmp_path / "again.json") == first
    assert all((first.topology.cores, first.topology.links, first.topology.ports))


def test_a_file_from_before_topologies_is_planned_from_its_gpus_cores(cluster):
    document = json.loads((ROOT / "tests/data/machine-v1.json").read_text())
    for n, gpu in enumerate(document["gpus"]):
        gpu["cpus"] = [4 * n + each for each in range(4)]
    write_tree(cluster.folder, {"old.json": json.dumps(document)})
    assert all(cpus == f"{4 * n}-{4 * n + 3}" for n, cpus, _ in plan(cluster, "old.json", 2))


@pytest.mark.parametrize("spell", [float, str, " {} ".format, "{}.0".format])
def test_an_edited_file_reads_the_same(cluster, tmp_path, spell):
    cluster.board(BOARDS["odd"]).check("--record", "live.json")
    text = (tmp_path / "live.json").read_text()
    edited = json.dumps(json.loads(text, parse_int=lambda digits: spell(int(digits))))
    write_tree(
        tmp_path, {"edited.json": edited.replace('"cuda"', '" CUDA"').replace("verbs", "Verbs ")}
    )
    assert loading.load(tmp_path / "edited.json") == loading.load(tmp_path / "live.json")


def test_json_gives_a_name_as_it_is_and_the_table_does_not(cluster, tmp_path):
    cluster.nvidia(1).check("--record", "live.json")
    document, name = json.loads((tmp_path / "live.json").read_text()), "H\x1b[31m\xa0\n100"
    document["gpus"][0]["name"] = name
    write_tree(tmp_path, {"odd.json": json.dumps(document)})
    assert cluster.report("--simulate", "odd.json")[1]["ranks"][0]["device"]["name"] == name
    assert "\x1b" not in cluster.check("--simulate", "odd.json", "--explain").stdout
    with simulate(tmp_path / "odd.json"):
        assert str(rankmap.physical_device()).isprintable()
