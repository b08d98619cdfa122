import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankmap
from rankmap._node import loading, machine_file
from rankmap.testing import simulate
from tests.driver.hardware import GIB, AmdGpu, Card, cgroup_files

# Written by the first release. It must open, whole, in every later one: never edit it.
VERSION_1 = Path(__file__).parent.parent / "data/machine-v1.json"


def seen(machine):
    with simulate(machine):
        devices = rankmap.visible_devices()
        return [(d.physical_index, d.name, rankmap.memory(d).free / GIB) for d in devices]


def test_format_version_1_opens_whole(tmp_path):
    assert seen(VERSION_1) == [
        (1, "NVIDIA H100", 78),
        (0, "NVIDIA T4", 16),
        (3, "NVIDIA A100 MIG 20gb", 20),
        (3, "NVIDIA A100 MIG 10gb", 10),
    ]
    machine_file.save(loading.load(VERSION_1), str(tmp_path / "again.json"))
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())


@pytest.mark.parametrize("name", ["topology", "tiles"])
def test_version_1_with_its_later_keys_opens_whole(tmp_path, name):
    stored = VERSION_1.with_name(f"machine-v1-{name}.json")
    machine_file.save(loading.load(stored), str(tmp_path / "again.json"))
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(stored.read_text())


@pytest.mark.parametrize(
    ("shorthand", "gpus", "gib"),
    [
        ("4x80GiB", 4, 80),
        ("4x80GB", 4, 80),
        (" 4 X 80 gib\n", 4, 80),
        ("2\N{MULTIPLICATION SIGN}512M", 2, 0.5),
        ("1.5GB", 1, 1.5),
        ("0x8GiB", 0, 8),
    ],
)
def test_shorthands(shorthand, gpus, gib):
    assert [free for _, _, free in seen(shorthand)] == [gib] * gpus


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, "\t", 8])
def test_a_file_as_an_editor_saves_it(tmp_path, encoding, indent):
    text = json.dumps(json.loads(VERSION_1.read_text()), indent=indent, sort_keys=True)
    (tmp_path / "m.json").write_text(f"{text}\n\n", encoding=encoding, newline="\r\n")
    assert seen(tmp_path / "m.json") == seen(VERSION_1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:200], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[]", "is a list, not an object"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version is 2.*upgrade"),
        (lambda text: text.replace('"mps": false', '"mps": "no"'), 'mps is "no", not true or'),
        (lambda text: text.replace('"free": ', '"free": -'), r"gpus\[0\].memory.free is -"),
        (lambda text: text.replace('"name"', '"nome"'), r"gpus\[0\].name is missing"),
        (lambda text: text + " " * (64 << 20), "limit of 64 MiB"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_cause(tmp_path, change, cause):
    (tmp_path / "m.json").write_text(change(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=f"m.json.*{cause}"):
        seen(tmp_path / "m.json")


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ("4x80", "not a shorthand"),
        ("", "not a shorthand"),
        ("/", "Is a directory"),
        ("/dev/zero", "64 MiB"),
        ("5000x80GiB", "at most 1024 GPUs"),
        ("4x0GiB", "more than 0 bytes"),
    ],
)
def test_what_is_no_machine(machine, cause):
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(ValueError, match=cause):
        seen(machine)
    assert len(os.listdir("/proc/self/fd")) == before


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@given(st.data(), st.sampled_from([None, True, -1, 0, 3, 1.5, 10**30, "", "\x1b[2J", [], {}, [0]]))
def test_no_wrong_field_gets_past_as_a_crash(tmp_path_factory, data, value):
    document = json.loads(VERSION_1.read_text())
    holder, key = data.draw(st.sampled_from(list(places(document))))
    holder[key] = value
    path = tmp_path_factory.getbasetemp() / "changed.json"
    path.write_text(json.dumps(document))
    try:
        with simulate(path):
            answer = f"{rankmap.physical_device()} {rankmap.nbytes_avail_mapper().explain()}"
    except (ValueError, rankmap.RankmapError) as error:
        answer = str(error)
        assert "changed.json" in answer or "simulated" in answer
    assert answer.replace("\n", "").isprintable()


@pytest.mark.any_mpi
@pytest.mark.parametrize(
    "install",
    [
        lambda c: c.nvidia(Card(name="T4"), Card(speed=5, used=2 * GIB), Card(lost=True)),
        lambda c: c.nvidia(Card(slices=(4 * GIB, 2 * GIB))),
        lambda c: c.nvidia(Card(unified=True)),
        lambda c: c.nvidia(Card(exclusive=True)),
        lambda c: c.amd(AmdGpu(1, 9), AmdGpu(2, 3, used=GIB)),
        lambda c: c,
    ],
    ids=["mixed", "MIG", "unified", "exclusive", "AMD", "no GPU"],
)
def test_a_replay_gives_what_the_machine_gave(cluster, install):
    def answers(status, document):
        ranks = [(r["device"], r["budget"] | {"disk": 0}, r["sharers"]) for r in document["ranks"]]
        return status, ranks, [(f["code"], f["ranks"]) for f in document["findings"]]

    install(cluster).files(cgroup_files(2, "alice", {"alice": (16, 1)}))
    real = cluster.report("--record", "m.json", ranks=3, env={"USER": "alice", "KEY": "alice"})
    assert "alice" not in (cluster.folder / "m.json").read_text()
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"):
        cluster.env.pop(name, None)
    replay = cluster.report("--simulate", "m.json", ranks=3)
    assert (real[1]["simulated"], replay[1]["simulated"]) == (False, True)
    assert answers(*replay) == answers(*real)


def test_a_failed_write_leaves_the_older_file_whole(cluster):
    folder = cluster.folder / "saved"
    folder.mkdir()
    (folder / "m.json").write_text("older")
    limited = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", "python", "-B", "-m", "rankmap.check"]
    done = cluster.command(*limited, "--simulate", "64x8GiB", "--record", folder / "m.json")
    assert done.returncode == 2
    assert "m.json': File too large" in done.stderr
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("m.json", "older")]
