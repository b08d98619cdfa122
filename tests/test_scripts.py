import re
import shlex
import sys

import pytest

import rankmap
from tests.cluster import ROOT, clean_environment, run

GPU_CHECK = [sys.executable, ROOT / "scripts/gpu-check"]


def statuses(done):
    rows = re.findall(r"^(ok|skip|FAIL) +(.*?):", done.stdout, re.M)
    return {name: status for status, name in rows if "cupy" not in name}


@pytest.mark.slow
def test_gpu_check_on_one_gpu_with_no_mpi_library_and_no_network(cluster):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "mpich", "--dest", "wheels"]
    assert cluster.command(*pip).returncode == 0
    env = {"PATH": f"{ROOT / 'tests/driver'}:{cluster.folder}", "MPI4PY_LIBMPI": "/no/libmpi.so"}
    env |= {"PIP_INDEX_URL": "file:///nowhere"}
    (cluster.folder / "python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (cluster.folder / "python3").chmod(0o755)
    call = [*GPU_CHECK, "--no-kernels", "--wheels", "wheels", "--out", "out"]
    done = cluster.nvidia(1).with_runtime().command(*call, env=env, timeout=480)
    assert done.returncode == 0, done.stdout
    skipped = [name for name, status in statuses(done).items() if status != "ok"]
    need_kernels = "search_with_adam", "join_on_a_full_gpu", "workload", "shard"
    assert skipped == [f"{name} (torch)" for name in need_kernels] + ["jax_shares (jax)", "devito"]
    assert "context (torch): 532 MiB" in done.stdout
    assert "largest_block (torch): 34.0 MiB of the 7660 MiB free can't" in done.stdout
    assert (cluster.folder / "out/report.txt").read_text() == done.stdout
    assert "H100" in cluster.check("--simulate", "out/machine.json").stdout


@pytest.mark.slow
def test_gpu_check_without_mpi(cluster):
    steps = ["identity", "shares_before_a_context", "limit_memory", "distributed", "search"]
    steps.append("devito")
    done = cluster.nvidia(2).with_runtime().command(*GPU_CHECK, "--no-kernels", "--no-mpi", *steps)
    assert list(statuses(done).values()) == ["ok"] * 8, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "step", "shown"),
    [
        ({"context_mib": 700}, "context", "a context takes 707 MiB, above the estimate"),
        ({"withheld_mib": 90}, "largest_block", "90.0 MiB of the 7660 MiB free can't be allocated"),
        ({"withheld_mib": 200}, "allocate", "torch could not allocate the share"),
    ],
)
def test_gpu_check_fails_where_an_estimate_is_too_low(cluster, fault, step, shown):
    done = cluster.nvidia(1, **fault).with_runtime().command(*GPU_CHECK, "--no-kernels", step)
    assert done.returncode == 1
    assert shown in done.stdout


@pytest.mark.slow
def test_a_hung_step_of_gpu_check_costs_a_minute_and_shows_where(cluster):
    call = [*GPU_CHECK, "--no-kernels", "nvidia_smi", "nearest"]
    done = cluster.nvidia(1, hang=1).with_runtime().command(*call, timeout=75)
    assert statuses(done) == {
        "machine": "ok",
        "record": "ok",
        "nvidia_smi": "ok",
        "nearest": "FAIL",
    }
    assert "in make_current" in done.stdout


@pytest.mark.gpu
@pytest.mark.slow
def test_gpu_check_on_a_real_gpu():
    if not rankmap.visible_devices():
        pytest.skip("this machine has no GPU")
    done = run(GPU_CHECK, clean_environment(), timeout=580)
    assert done.returncode == 0, done.stdout


def test_gpu_check_keeps_its_report_through_a_full_output_and_a_wrong_call(cluster):
    call = f"{shlex.join(map(str, GPU_CHECK))} --no-mpi --out out"
    done = cluster.nvidia(1).command("sh", "-c", f"{call} nvidia_smi >/dev/full")
    assert done.returncode == 1
    assert done.stderr == "gpu-check: can't write to standard output: No space left on device\n"
    assert cluster.command("sh", "-c", f"{call} banana").returncode == 2
    assert "ok    nvidia_smi" in (cluster.folder / "out/report.txt").read_text()
