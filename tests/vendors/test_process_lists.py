"""Lists of a GPU's processes whose pids are not the ones that this process knows."""

import re

import pytest

from tests.claimants import SPENDING, Claimant
from tests.driver.hardware import GVISOR_FILES

WITH_CUDA = {"/proc/1/maps": "7f00-7f01 r-xp 00000000 00:2a 7 /usr/lib/libcuda.so.580.159"}
RUNS_OUT = """
rankmap.bind()
assert take(3 * GIB)
with rankmap.watch():
    raise RuntimeError("CUDA out of memory. Tried to allocate 6.00 GiB.")
"""


@pytest.fixture
def sandbox(cluster):
    return cluster.nvidia(1, processes="pid1").files(GVISOR_FILES)


def test_the_stand_in_is_as_sparing_as_gvisor(sandbox):
    code = """
        import pynvml
        rankmap.bind()
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        sizes = [line.split(":")[0] for line in open("/proc/self/status") if "kB" in line]
        report([[each.pid for each in listed], sizes])
    """
    assert sandbox.python(code) == [[1], ["VmSize", "VmRSS", "VmData"]]


@pytest.mark.parametrize("processes", ["pid1", "hosts"])
def test_a_list_that_lacks_this_process_blames_nobody(cluster, processes):
    cluster.nvidia(1, processes=processes).files(GVISOR_FILES)
    said = cluster.command("python", cluster.script(RUNS_OUT, SPENDING)).stderr
    assert "the driver can't tell its whole use" in said
    assert "3.5 GiB in processes that can't be named here" in said
    assert not re.search(r"pid \d+ \(", said)
    with Claimant(cluster) as rank:
        assert rank("[bind(), take(3 * GIB)]") == [0, True]
        assert not re.search(r"pid \d+ holds", rank("bind(need='6GiB')"))


@pytest.mark.parametrize("files", [{}, GVISOR_FILES | WITH_CUDA], ids=["a shell", "a launcher"])
def test_pid_1_is_not_blamed_by_a_process_that_has_no_context(cluster, files):
    sandbox = cluster.nvidia(1, processes="pid1").files(files)
    with Claimant(sandbox) as other, Claimant(sandbox) as newcomer:
        assert other("[bind(), take(3 * GIB)]") == [0, True]
        findings = {each["code"]: each["message"] for each in sandbox.report()[1]["findings"]}
        assert "3.5 GiB in use outside this job, so" in findings["gpu-busy"]
        assert "unlisted processes hold 3.5 GiB" in newcomer("bind(need='6GiB')")


def test_pid_1_is_believed_where_it_has_loaded_cuda_under_linux(cluster):
    """A container's own program is its pid 1."""
    cluster.nvidia(1, processes="pid1").files(WITH_CUDA)
    with Claimant(cluster) as other, Claimant(cluster) as newcomer:
        assert other("[bind(), take(3 * GIB)]") == [0, True]
        assert re.search(r"pid 1\b.* holds 3.5 GiB", newcomer("bind(need='6GiB')"))
        assert not re.search(r"pid 1\b", other("bind(need='9GiB')"))
