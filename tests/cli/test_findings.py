import os
import re
import subprocess
import sys

import pytest

from rankmap._cli.findings import SEVERITY
from tests.cluster import ROOT, on_nodes
from tests.driver.hardware import GIB, Card, cgroup_files

MASK = "CUDA_VISIBLE_DEVICES"


def found(document):
    ranks = {}
    for finding in document["findings"]:
        ranks.setdefault(finding["code"], []).extend(finding["ranks"])
    ranks.pop("gpu-aware-mpi", None)  # every MPI job on GPUs has it
    return ranks


@pytest.mark.any_mpi
@pytest.mark.parametrize(
    ("cards", "ranks", "env", "expected"),
    [
        ([4], 4, {}, {}),
        ([4], 2, {}, {}),
        ([Card(used=GIB // 2)], 1, {}, {}),
        ([1], 2, {}, {"shared-gpu": [0, 1]}),
        ([], 2, {}, {"no-gpu": [0, 1]}),
        ([1], 2, {MASK: "7"}, {"no-device": [0, 1]}),
        ([Card(exclusive=True)], 2, {}, {"exclusive-shared": [0, 1], "shared-gpu": [0, 1]}),
        ([Card(exclusive=True)], 2, {"CUDA_MPS_PIPE_DIRECTORY": "p"}, {"shared-gpu": [0, 1]}),
        ([1, Card(used=8 * GIB)], 2, {}, {"no-memory": [1], "gpu-busy": [1]}),
        ([2], 2, {MASK: "1"}, {"idle-gpu": [0, 1], "shared-gpu": [0, 1]}),
        ([2], 3, {}, {"uneven-sharing": [0, 2], "uneven-shares": [0, 2], "shared-gpu": [0, 2]}),
        ([2], 2, {MASK: "1,0,9"}, {"mask-entry-ignored": [0, 1]}),
        ([2, Card(lost=True)], 2, {}, {"lost-gpu": [0, 1]}),
        ([Card(name="T4"), Card(speed=5)], 2, {}, {"order-differs": [0, 1]}),
    ],
)
def test_findings_and_exit_codes(cluster, cards, ranks, env, expected):
    if cards:
        cluster.nvidia(*cards)
    status, document = cluster.report(ranks=ranks, env=env)
    assert found(document) == expected
    severities = {finding["severity"] for finding in document["findings"]}
    assert status == ("error" in severities)
    assert cluster.report("--strict", ranks=ranks, env=env)[0] == bool(severities - {"note"})


def test_each_code_has_its_severity_and_its_place_in_the_manual():
    codes = {
        "error": "no-device launcher-mismatch exclusive-shared no-memory",
        "warning": "launchers-disagree idle-gpu uneven-sharing mask-entry-ignored gpu-busy "
        "lost-gpu driver-differs far-gpu crowded-cores integrated-gpu no-gpu-ipc unknown-shard",
        "note": "shared-gpu order-differs cgroup-limit no-gpu no-mpi hidden-gpus uneven-shares "
        "gpu-aware-mpi unknown-memory unsure-free-memory claimed-gpu",
    }
    expected = {code: severity for severity, names in codes.items() for code in names.split()}
    assert expected == SEVERITY
    page = (ROOT / "docs/findings.md").read_text()
    assert dict(re.findall(r"^\| `([a-z-]+)` \| (\w+) \|", page, re.M)) == expected


def test_a_launcher_variable_that_is_no_number(cluster):
    env = {"TORCHELASTIC_RUN_ID": "a", "LOCAL_RANK": "x"}
    status, document = cluster.nvidia(1).report(env=env)
    assert (status, found(document)) == (1, {"launcher-mismatch": [0]})
    assert "LOCAL_RANK=x" in document["findings"][0]["message"]


def test_gpu_busy_names_the_process(cluster):
    cluster.nvidia(1, context_mib=2048)
    holder = [sys.executable, "-c", "import rankmap; print(rankmap.bind(), flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(holder, env=cluster.env, **pipes) as process:
        process.stdout.readline()
        (finding,) = cluster.report()[1]["findings"]
        process.communicate(b"\n")
    assert f"2.0 GiB in use outside this job (pid {process.pid} train)" in finding["message"]


def test_driver_differs(cluster):
    cluster.nvidia(1, nodes=3)
    (cluster.folder / "node/127.0.0.2/options").write_text("driver 550.54\n")
    assert found(cluster.report(ranks=3, launcher=on_nodes(3, 1))[1]) == {"driver-differs": [1]}


def test_cgroup_limit(cluster):
    cluster.nvidia(1).files(cgroup_files(2, "job", {"job": (4, 0)}))
    assert found(cluster.report()[1]) == {"cgroup-limit": [0]}


@pytest.mark.parametrize(("policy", "expected"), [("cyclic", {"far-gpu": [0, 1]}), ("nearest", {})])
def test_far_gpu(cluster, policy, expected):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    cluster.nvidia(Card(cpus=(second,)), Card(cpus=(first,)))
    pinned = [*cluster.mpi.mpirun, "-bind-to", f"user:{first},{second}"]
    assert found(cluster.report("--policy", policy, ranks=2, launcher=pinned)[1]) == expected
