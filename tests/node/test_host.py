"""Limits are read from trees that these tests make, never from this machine's own cgroups."""

import os
import shutil
import tempfile

import pytest

from tests.cluster import on_nodes
from tests.driver.hardware import GIB, MIB, cgroup_files, host_files, write_tree

HOST = "report(rankmap.nbytes_avail_mapper(comm)['host'] / GIB)"


@pytest.mark.any_mpi
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("groups", "gib"),
    [
        ({"job": (None, 0), "job/step": (None, 0)}, 32),
        ({"job": (None, 0), "job/step": (8, 2)}, 3),
        ({"job": (10, 6), "job/step": (8, 2)}, 2),
        ({"job": (10, 6), "job/step": (None, 2)}, 2),
        ({"job": (10, 10, 6), "job/step": (None, 0)}, 3),
        ({"job": (10, 11), "job/step": (None, 0)}, 0),
        ({"job": (500, 0), "job/step": (None, 0)}, 32),
    ],
    ids=["none", "own", "tighter ancestor", "ancestor", "cache is room", "over", "above the RAM"],
)
def test_the_host_share_of_2_ranks(cluster, version, groups, gib):
    assert cluster.files(cgroup_files(version, "job/step", groups)).job(2, HOST) == [gib] * 2


def test_memory_high_is_a_limit(cluster):
    cluster.files(cgroup_files(2, "job", {"job": (16, 0)}))
    cluster.files({"/sys/fs/cgroup/job/memory.high": 4 * GIB})
    assert cluster.python("report(rankmap.memory().free)") == 4 * GIB


@pytest.mark.parametrize("version", [1, 2])
def test_a_container_whose_mount_starts_at_its_own_group(cluster, version):
    cluster.files(cgroup_files(version, "docker/abc", {"": (4, 1)}, root="/docker/abc"))
    assert cluster.python("report(rankmap.memory().free)") == 3 * GIB


def test_a_v1_limit_above_the_containers_mount(cluster):
    cluster.files(cgroup_files(1, "docker/abc", {"": (None, 1)}, root="/docker/abc"))
    cluster.files({"/sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {4 * GIB}"})
    assert cluster.python("report(rankmap.memory().free)") == 3 * GIB


def test_a_limit_whose_usage_cannot_be_read(cluster):
    cluster.files(cgroup_files(2, "job", {"job": (4, 0)}))
    cluster.files({"/sys/fs/cgroup/job/memory.current": ""})
    error = cluster.python("report(failure(rankmap.nbytes_avail_mapper))")
    assert error.startswith("MemoryQueryError")
    assert "memory.current" in error


@pytest.mark.parametrize(("kind", "sharers"), [("xfs", 2), ("lustre", 4), ("nfs4", 4)])
def test_a_network_disk_is_divided_among_the_whole_job(cluster, tmp_path, kind, sharers):
    device = tmp_path.stat().st_dev
    mount = f"1 0 {os.major(device)}:{os.minor(device)} / / rw - {kind} store rw"
    code = f"""
        avail = rankmap.nbytes_avail_mapper(comm, scratch={str(tmp_path)!r})
        report([avail["disk"], avail.sharers["disk"]])
    """
    results = cluster.files({"/proc/self/mountinfo": mount}).job(4, code, launcher=on_nodes(2, 2))
    free = pytest.approx(shutil.disk_usage(tmp_path).free / sharers, rel=0.05, abs=64 * MIB)
    assert results == [[free, sharers]] * 4


def test_ranks_outside_comm_share_a_network_disk_too(cluster, tmp_path):
    device = tmp_path.stat().st_dev
    mount = f"1 0 {os.major(device)}:{os.minor(device)} / / rw - lustre store rw"
    code = f"""
        comms = MPI.COMM_SELF, None
        budgets = [rankmap.nbytes_avail_mapper(c, scratch={str(tmp_path)!r}) for c in comms]
        report([avail.sharers["disk"] for avail in budgets])
    """
    cluster.files({"/proc/self/mountinfo": mount})
    assert cluster.job(2, code, launcher=on_nodes(2, 1)) == [[2, 2]] * 2


@pytest.mark.parametrize("available", ["", "MemAvailable: 999999999999 kB\n"])
def test_a_meminfo_whose_available_figure_is_missing_or_impossible(cluster, available):
    rest = "".join(f"{name}: 0 kB\n" for name in ("Buffers", "Cached", "Active", "Inactive"))
    cluster.files({"/proc/meminfo": f"MemTotal: 8192 kB\nMemFree: 1024 kB\n{available}{rest}"[:-1]})
    assert cluster.python("report(rankmap.memory().free)") == 1 << 20


V2, V1 = "/sys/fs/cgroup", "/sys/fs/cgroup/memory"
FREE = "report(rankmap.memory().free / GIB)"


@pytest.mark.parametrize(
    ("version", "more", "gib"),
    [
        (2, {f"{V2}/job/memory.stat": f"inactive_file {3 * GIB}\nfile_dirty {2 * GIB}"}, 2),
        (1, {f"{V1}/job/memory.stat": f"total_active_file {3 * GIB}\ntotal_writeback {GIB}"}, 3),
        (
            1,
            {
                f"{V1}/job/memory.memsw.limit_in_bytes": 8 * GIB,
                f"{V1}/job/memory.memsw.usage_in_bytes": 15 * GIB // 2,
            },
            0.5,
        ),
        (2, {"/proc/self/mountinfo": ""}, 1),
        (1, {"/proc/self/mountinfo": ""}, 1),
        (2, {"/proc/self/cgroup": "0::/../other", f"{V2}/memory.max": GIB}, 64),
    ],
    ids=["dirty", "writeback", "with swap", "no mountinfo", "no mountinfo v1", "outside"],
)
def test_what_the_kernels_cgroup_docs_add(cluster, version, more, gib):
    assert cluster.files(cgroup_files(version, "job", {"job": (8, 7)}) | more).python(FREE) == gib


def test_a_subtree_that_is_mounted_over_the_whole_tree(cluster):
    files = cgroup_files(2, "job/step", {"step": (4, 1)})
    files["/proc/self/mountinfo"] += f"\n31 30 0:99 /job {V2} rw - cgroup2 cgroup2 rw"
    assert cluster.files(files).python(FREE) == 3


def test_a_cgroup_namespace_with_the_hosts_mount(cluster):
    groups = {"a": (None, 0), "a/other": (2, 1), "a/ours": (4, 1)}
    cluster.files(cgroup_files(2, "", groups, root="/../.."))
    code = f"""
        with open(os.environ["STANDIN_ROOT"] + "{V2}/a/ours/cgroup.procs", "w") as file:
            print(1, os.getpid(), sep="\\n", file=file)
        {FREE}
    """
    assert cluster.python(code) == 3


def test_strict_overcommit_is_a_limit(cluster):
    meminfo = host_files()["/proc/meminfo"]
    meminfo += f"\nCommitLimit: {9 << 20} kB\nCommitted_AS: {4 << 20} kB"
    cluster.files({"/proc/meminfo": meminfo, "/proc/sys/vm/overcommit_memory": 0})
    assert cluster.python(FREE) == 64
    assert cluster.files({"/proc/sys/vm/overcommit_memory": 2}).python(FREE) == 5


@pytest.mark.any_mpi
@pytest.mark.parametrize("name", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_limit_on_the_process_is_each_ranks_own_and_can_be_spent(cluster, name):
    code = f"""
        import resource, mmap
        def take(nbytes):
            return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        resource.setrlimit(resource.{name}, (4 * GIB, resource.RLIM_INFINITY))
        held = [take(GIB)]
        avail = rankmap.nbytes_avail_mapper(comm)
        assert "{name}" in avail.explain() and avail.sharers["host"] == 2
        over = failure(take, avail["host"] + 128 * MIB)
        held.append(take(avail["host"]))
        report([avail["host"] // GIB, over[:7]])
    """
    assert cluster.nvidia(1).job(2, code) == [[2, "OSError"]] * 2


@pytest.mark.any_mpi
@pytest.mark.parametrize("asked", ["comm", "None"])
def test_slurms_grant_less_what_the_ranks_hold(cluster, asked):
    code = f"""
        held = b"x" * (300 * MIB * rank)
        report(rankmap.nbytes_avail_mapper({asked})["host"] // MIB)
    """
    shares = cluster.nvidia(1).job(2, code, env={"SLURM_MEM_PER_NODE": "4000"})
    assert 3400 < sum(shares) <= 3700


@pytest.mark.parametrize(
    ("member", "limit", "gib"), [("job", 2, 1), ("job", 32, 3), ("slurm/uid_1/job_7", 8, 7)]
)
def test_a_cgroup_that_shows_the_grant_takes_its_place(cluster, member, limit, gib):
    cluster.files(cgroup_files(2, member, {member: (limit, 1)}))
    assert int(cluster.python(FREE, SLURM_MEM_PER_NODE="4000", SLURM_JOB_ID="7")) == gib


@pytest.mark.parametrize(
    ("env", "gib"),
    [
        ({}, 7),
        ({"SLURM_JOB_SLUID": "sEKNKTV3WPV500"}, 7),
        ({"SLURM_JOB_SLUID": "sEKNKTV3WPV600"}, 3),
    ],
)
def test_a_jobs_cgroup_may_be_named_by_its_sluid(cluster, env, gib):
    job = "system.slice/slurmstepd.scope/sEKNKTV3WPV500"
    cluster.files(cgroup_files(2, f"{job}/step_0/user/task_0", {job: (8, 1)}))
    assert int(cluster.python(FREE, SLURM_MEM_PER_NODE="4000", SLURM_JOB_ID="7", **env)) == gib


def test_the_grant_of_a_step_shows_only_in_its_rss_limit(cluster):
    code = f"import resource; resource.setrlimit(resource.RLIMIT_RSS, (GIB, 3 * GIB)); {FREE}"
    assert int(cluster.python(code, SLURM_MEM_PER_NODE="64000", SLURM_JOB_ID="7")) == 2
    assert cluster.python(code) == 64
    cluster.files(cgroup_files(2, "job_7", {"job_7": (60, 1)}))
    assert int(cluster.python(code, SLURM_JOB_ID="7")) == 2


def test_a_container_for_each_rank_does_not_multiply_the_grant(cluster):
    for rank in range(2):
        files = host_files() | cgroup_files(2, "", {"": (4, 0)})
        write_tree(cluster.folder / f"root{rank}", files)
    before, env = "os.environ['STANDIN_ROOT'] += str(rank)", {"SLURM_MEM_PER_NODE": "4096"}
    assert cluster.job(2, HOST, before=before, env=env) == [2, 2]


def test_limits_that_cannot_be_read_are_passed_over(cluster):
    cluster.files(cgroup_files(2, "job", {"job": (4, 0)}) | {f"{V2}/job/memory.max": "4 gigs"})
    code = "b = rankmap.nbytes_avail_mapper(); report([b['host'] // GIB, b.explain()])"
    share, text = cluster.python(code, SLURM_MEM_PER_CPU="lots\x1b")
    assert share == 64
    assert r"passed over: SLURM_MEM_PER_CPU=lots\x1b" in text
    assert f"passed over: '4 gigs' in {V2}/job/memory.max" in text


@pytest.mark.parametrize("listed", [False, True], ids=["by its magic number", "by mountinfo"])
def test_a_tmpfs_is_ram(cluster, tmp_path, listed):
    files, scratch = cgroup_files(2, "job", {"job": (4, 0)}), "/dev/shm"
    if listed:
        device, scratch = tmp_path.stat().st_dev, str(tmp_path)
        mount = f"1 0 {os.major(device)}:{os.minor(device)} / {scratch} rw - tmpfs tmpfs rw"
        files["/proc/self/mountinfo"] += f"\n{mount}"
    code = f"""
        avail = rankmap.nbytes_avail_mapper(comm, scratch={scratch!r}, reserve={{"disk": GIB}})
        report([avail["disk"], avail["host"], avail.explain()])
    """
    for disk, host, text in cluster.nvidia(1).files(files).job(2, code):
        assert disk <= host == GIB
        assert f"{scratch} (a tmpfs)" in text
        assert "the same bytes as host" in text


def test_a_recording_keeps_the_kinds_of_its_limits(cluster):
    code = """
        import resource
        from rankmap._cli import main
        resource.setrlimit(resource.RLIMIT_DATA, (4 * GIB, 4 * GIB))
        report(main(["check", "--record", "m.json"]))
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:  # past the stand-in's /dev/shm
        assert cluster.nvidia(2).python(code, TMPDIR=scratch) == 0
    for rank in cluster.report("--simulate", "m.json", "--ranks", 2)[1]["ranks"]:
        assert rank["budget"]["disk"] <= rank["budget"]["host"]
        assert rank["budget"]["host"] // GIB == 3


def test_a_proc_in_which_this_pid_says_nothing(cluster):
    """So it is in a pid namespace that keeps the outer /proc."""
    code = """
        os.makedirs(folder := f"root/proc/{os.getpid()}")
        open(f"{folder}/statm", "w").close()
        report([failure(rankmap.nbytes_avail_mapper), failure(rankmap.bind, pin_cpus=True)])
    """
    assert cluster.nvidia(1).python(code) == ["no error"] * 2
