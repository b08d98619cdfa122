"""`check` under a scheduler, where the node's other GPUs are other jobs'."""

import pytest

from tests.driver.hardware import GIB, AmdGpu, Card


def variables(text):
    return dict(pair.replace("MASK", "CUDA_VISIBLE_DEVICES").split("=") for pair in text.split())


def messages(document, code):
    return [each["message"] for each in document["findings"] if each["code"] == code]


@pytest.mark.any_mpi
def test_slurm_granted_gpu_2_of_4_to_two_ranks(cluster):
    env = variables("MASK=2 SLURM_JOB_ID=7 SLURM_JOB_GPUS=2 SLURM_GPUS_ON_NODE=1")
    assert cluster.nvidia(4).report("--strict", ranks=2, env=env)[0] == 0
    status, document = cluster.report("--strict", ranks=2, env=variables("MASK=2"))
    assert status == 1
    assert "no rank uses GPUs 0, 1, 3. Widen" in messages(document, "idle-gpu")[0]


@pytest.mark.parametrize(
    ("listed", "env", "idle"),
    [
        (4, "MASK=2 SLURM_JOB_ID=7", None),
        (4, "MASK=2 SLURM_JOB_GPUS=0,1,2,3 SLURM_STEP_GPUS=2", None),
        (4, "MASK=2 SLURM_JOB_GPUS=2 SLURM_GPUS_ON_NODE=many", None),
        (4, "MASK=2 SLURM_JOB_GPUS=2,3", "GPU 3, which Slurm granted"),
        (4, "MASK=2 SLURM_GPUS_ON_NODE=4", "GPUs 0, 1, 3, which Slurm granted"),
        (4, "MASK=2 SLURM_GPUS_ON_NODE=2", "1 more GPU, which Slurm granted"),
        (4, "MASK=2 SLURM_JOB_GPUS=0,1", "1 more GPU, which Slurm granted"),
        (2, "MASK=0 SLURM_JOB_GPUS=2,3", "GPU 1, which Slurm granted"),
        (4, "MASK=2 SLURM_GPUS_ON_NODE=4 FLUX_JOB_ID=f1", None),
        (4, "MASK=2 PBS_JOBID=7.head", None),
        (4, "MASK=2 LSB_JOBID=7", None),
        (4, "MASK=2 SGE_HGR_gpu=gpu2", None),
        (4, "MASK=2 _CONDOR_AssignedGPUs=CUDA2,CUDA3", "1 more GPU, which HTCondor granted"),
    ],
)
def test_only_a_granted_gpu_is_called_idle(cluster, listed, env, idle):
    document = cluster.report("--simulate", f"{listed}x8GiB", "--ranks", 2, env=variables(env))[1]
    found = messages(document, "idle-gpu")
    assert [f"no rank uses {idle}" in each for each in found] == [True] * bool(idle), found
    assert not any("Widen" in each for each in found)


def test_another_jobs_slice_is_not_idle(cluster):
    env = variables("MASK=0 SLURM_JOB_GPUS=0 SLURM_GPUS_ON_NODE=1")
    cluster.nvidia(Card(80 * GIB, slices=(10 * GIB,) * 3))
    assert cluster.report("--strict", ranks=2, env=env)[0] == 0


@pytest.mark.parametrize(("granted", "warnings"), [("1", 0), ("0,1", 1)])
def test_a_card_that_is_not_granted_is_not_advised(cluster, granted, warnings):
    cluster.amd(AmdGpu(9, 1), AmdGpu(0, 2, total=GIB // 2, target=100306, gtt=64 * GIB))
    env = {"ROCR_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": granted}
    assert len(messages(cluster.report(env=env)[1], "integrated-gpu")) == warnings
