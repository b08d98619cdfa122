"""A job that Slurm has granted some of a GPU's shards."""

import pytest

from rankmap._node.shards import granted
from tests.claimants import SPENDING, Claimant
from tests.driver.hardware import GIB, Card, write_tree

NODES = "NodeName=login,n[01-04,09]a[1-2] CPUs=8 Gres=gpu:2,shard:8"
PER_FILE = "Name=shard Count=6 File=/dev/nvidia0\nName=shard Count=2 File=/dev/nvidia1"


def job(folder, conf=NODES, **files):
    write_tree(folder, {"slurm.conf": conf} | {f"{n}.conf": text for n, text in files.items()})
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_SHARDS_ON_NODE": "1",
        "SLURM_GPUS_ON_NODE": "1",
        "SLURMD_NODENAME": "n03a2",
        "SLURM_CONF": str(folder / "slurm.conf"),
    }


@pytest.mark.parametrize(
    ("conf", "files", "total"),
    [
        (NODES, {}, 4),
        (NODES, {"gres": "Name=gpu File=/dev/nvidia[0-1]\nName=shard Count=8"}, 4),
        (NODES, {"gres": PER_FILE}, 6),
        (NODES, {"gres": "NodeName=n[01-03]a2 Name=shard Count=10 File=/dev/nvidia[0-1]"}, 5),
        (NODES, {"gres": "NodeName=n04a2 Name=shard Count=99 File=/dev/nvidia0"}, 4),
        ('nodename=n03a2 \\\n gres="gpu:a100:4(S:0,1),shard:a100:64" # Gres=shard:1', {}, 16),
        ("NodeName=n03a2 Gres=gpu:t4:2,gpu:l4:1,shard:t4:4,shard:l4:8", {}, 8),
        ("NodeName=n03a2 Gres=gpu,shard:3", {}, 3),
        ("NodeName=n03a2 Gres=gpu:3,shard:8", {}, 3),
        ("NodeName=DEFAULT Gres=gpu:1,shard:5\nNodeName=n03a2\nNodeName=DEFAULT Gres=gpu:1", {}, 5),
        ("Include nodes.conf", {"nodes": NODES}, 4),
        ("Include slurm.conf", {}, 0),
        ("NodeName=n[1-4]a2 Gres=gpu:2,shard:8", {}, 0),
        ("NodeName=n03a2 Gres=gpu:0,shard:8", {}, 0),
        ("NodeName=n[03a2 Gres=\udcff\n=\n[", {"gres": "Name=shard Count=x File="}, 0),
    ],
)
def test_the_shards_of_a_gpu_from_slurms_files(tmp_path, conf, files, total):
    shards = granted(job(tmp_path, conf, **files))
    assert (shards.total, bool(shards.doubt)) == (total, not total)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"SLURM_SHARDS_ON_NODE": "x"}, "SLURM_SHARDS_ON_NODE=x, which is not a count"),
        ({"SLURM_SHARDS_ON_NODE": "5"}, "doesn't say how many"),
        ({"SLURM_GPUS_ON_NODE": "2"}, "several GPUs"),
        ({"SLURM_CONF": "/no/such/slurm.conf"}, "/no/such/slurm.conf doesn't say"),
    ],
)
def test_a_part_that_cannot_be_known_is_a_warning(cluster, change, cause):
    env = job(cluster.folder) | change
    status, document = cluster.nvidia(Card(used=4 * GIB)).report("--strict", env=env)
    (finding,) = document["findings"]
    assert (status, finding["code"]) == (1, "unknown-shard")
    assert cause in finding["message"]
    assert cause in cluster.python("report(rankmap.nbytes_avail_mapper().explain())", **env)


@pytest.mark.parametrize("processes", ["", "hosts"])
def test_the_ranks_divide_the_jobs_part(cluster, processes):
    code = """
        before = share(comm)
        rankmap.bind(comm)
        assert take(4 * GIB)
        comm.Barrier()
        report([before, round(share(comm) / 1024), failure(rankmap.bind, comm, need="21GiB")])
    """
    cluster.nvidia(Card(80 * GIB, used=30 * GIB), processes=processes)
    for before, after, error in cluster.job(2, code, before=SPENDING, env=job(cluster.folder)):
        assert (before, after) == (10240 - 640, 5)
        assert "1 of Slurm's 4 shards limits it" in error


def test_the_other_shards_are_other_jobs(cluster):
    env = job(cluster.folder)
    with Claimant(cluster.nvidia(Card(80 * GIB))) as other:
        assert other("[bind(need='50GiB'), take(40 * GIB)]") == [0, True]
        status, document = cluster.report("--strict", env=env)
        assert (status, document["ranks"][0]["budget"]["device"] // GIB) == (0, 19)
        assert other("take(25 * GIB)")
        assert "gpu-busy" in (each["code"] for each in cluster.report(env=env)[1]["findings"])
