import pickle

import pytest

import rankmap
from rankmap.testing import simulate
from tests.driver.hardware import GIB, MIB, Card

FIGURES = "m = rankmap.memory(); report([m.total, m.free, m.used, m.cached, m.source])"


@pytest.mark.any_mpi
@pytest.mark.parametrize("used", [0, 3 * GIB, 8 * GIB], ids=["idle", "busy", "full"])
def test_every_rank_on_a_gpu_gets_integers_without_a_context(cluster, used):
    results = cluster.nvidia(Card(used=used, reserved=300 * MIB)).job(3, FIGURES)
    assert results == [[8 * GIB + 300 * MIB, 8 * GIB - used, used, 0, "NVML"]] * 3
    assert cluster.log("cuInit") == []


def test_the_cpu_device_reports_the_host(cluster):
    assert cluster.python(FIGURES) == [128 * GIB, 64 * GIB, 64 * GIB, 0, "host memory"]


@pytest.mark.torch
def test_figures_are_live_and_torchs_cache_is_not_free(cluster):
    code = """
        import torch
        device = rankmap.visible_devices()[1]
        def look():
            memory = rankmap.memory(device)
            return [memory.free // MIB, memory.cached // MIB]
        seen = [look()]
        assert not torch.cuda.is_initialized()
        tensor = torch.empty(GIB, dtype=torch.uint8, device=device.to_torch())
        seen.append(look())
        del tensor
        seen.append(look())
        torch.cuda.empty_cache()
        report([*seen, look(), rankmap.memory().cached])
    """
    seen = cluster.nvidia(2).with_runtime().python(code)
    assert seen == [[8192, 0], [6636, 0], [6636, 1024], [7660, 0], 0]
    assert [gpu for _, gpu in cluster.log("context")] == [1]


def test_a_bare_number_is_not_a_device():
    with pytest.raises(TypeError, match=r"device is 0.*visible_devices\(\)\[number\]"):
        rankmap.memory(0)


def test_results_can_be_sent_to_other_ranks():
    with simulate("1x8GiB"):
        memory, budget = rankmap.memory(), rankmap.nbytes_avail_mapper(reserve={"host": 1})
    assert pickle.loads(pickle.dumps(memory)) == memory
    assert pickle.loads(pickle.dumps(budget)).explain() == budget.explain()
