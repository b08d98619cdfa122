import pytest

from rankmap._node.slurm import slurm_grant
from tests.driver.hardware import MIB


def variables(text):
    return {f"SLURM_{name}": value for name, value in (pair.split("=") for pair in text.split())}


@pytest.mark.parametrize(
    ("env", "mib"),
    [
        ("", None),
        ("MEM_PER_NODE=4000", 4000),
        ("MEM_PER_NODE=4G", 4096),
        ("MEM_PER_NODE=0", None),
        ("MEM_PER_CPU=0 CPUS_ON_NODE=4", None),
        ("MEM_PER_CPU=1000 CPUS_ON_NODE=4", 4000),
        ("MEM_PER_CPU=100 CPUS_ON_NODE=6 JOB_CPUS_PER_NODE=3", 300),
        ("MEM_PER_CPU=1000 CPUS_ON_NODE=4 JOB_CPUS_PER_NODE=72(x2),36", 4000),
        ("MEM_PER_CPU=10 CPUS_ON_NODE=72 JOB_CPUS_PER_NODE=72(x2),36", 720),
        ("MEM_PER_CPU=10 JOB_CPUS_PER_NODE=72(x2),36", 360),
        ("MEM_PER_CPU=1000 CPUS_PER_TASK=2", 2000),
        ("MEM_PER_CPU=1000", 1000),
        ("MEM_PER_GPU=8000 GPUS_ON_NODE=2", 16000),
        ("MEM_PER_GPU=8000 JOB_GPUS=0,2,3", 24000),
        ("MEM_PER_GPU=8000 GPUS_PER_NODE=a100:4", 32000),
        ("MEM_PER_GPU=8000", 8000),
        ("MEM_PER_NODE=4000 MEM_PER_CPU=1000 CPUS_ON_NODE=8", 4000),
    ],
)
def test_each_way_of_asking(env, mib):
    grant, skipped = slurm_grant(variables(env), None)
    assert (grant and grant.nbytes, skipped) == (mib and mib * MIB, [])


@pytest.mark.parametrize("value", ["", "-1", "1.5", "x", "9" * 5000, "\N{SUPERSCRIPT TWO}"])
@pytest.mark.parametrize("name", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"])
def test_a_size_that_cannot_be_read(name, value):
    grant, (skipped,) = slurm_grant({name: value}, None)
    assert grant is None
    assert skipped.startswith(f"{name}=")


def test_a_count_that_cannot_be_read_leaves_the_others():
    env = variables("MEM_PER_CPU=1000 CPUS_ON_NODE=many JOB_CPUS_PER_NODE=4")
    grant, (skipped,) = slurm_grant(env, None)
    assert grant.nbytes == 4000 * MIB
    assert skipped.startswith("SLURM_CPUS_ON_NODE=many")
