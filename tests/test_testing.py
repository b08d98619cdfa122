import pytest

import rankmap
from rankmap.testing import simulate
from tests.cluster import on_nodes
from tests.driver.hardware import GIB, MIB


def test_simulate_sets_the_real_masks_aside_and_nests(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with simulate("4x80GiB"):
        assert len(rankmap.visible_devices()) == 4
        with pytest.raises(KeyError), simulate("4x8GiB", mask="3,1", used=GIB):
            device = rankmap.physical_device()
            assert str(device) == "GPU 3 (Simulated 8GiB, cuda:0, simulated)"
            assert (rankmap.memory().free, rankmap.memory().source) == (7 * GIB, "simulated")
            raise KeyError
        assert rankmap.nbytes_avail_mapper()["device"] == 80 * GIB - 640 * MIB
    assert rankmap.physical_device().kind == "cpu"
    with pytest.raises(ValueError, match="the machine is now real"):
        rankmap.memory(device)


@pytest.mark.any_mpi
def test_the_variable_keeps_the_masks_and_bind_touches_no_device(cluster):
    code = """
        device = rankmap.bind(comm, isolate=True, limit_memory=True, pin_cpus=True)
        report([device.simulated, device.physical_index, len(rankmap.visible_devices())])
    """
    env = {"RANKMAP_SIMULATE": "4x80GiB", "CUDA_VISIBLE_DEVICES": "3,1"}
    assert cluster.nvidia(4).job(2, code, env=env) == [[True, 3, 1], [True, 1, 1]]
    assert cluster.log("cuInit") == []


def test_each_simulated_node_has_its_own_gpus(cluster):
    code = """
        with rankmap.testing.simulate("1x8GiB"):
            avail = rankmap.nbytes_avail_mapper(comm)
            report([rankmap.physical_device(comm).uuid, avail.sum["device"]])
    """
    uuids, sums = zip(*cluster.job(4, code, launcher=on_nodes(2, 2)), strict=True)
    assert uuids[0] == uuids[1] != uuids[2] == uuids[3]
    assert set(sums) == {4 * 3456 * MIB}


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("RANKMAP_SIMULATE", "four")
    with pytest.raises(ValueError, match="RANKMAP_SIMULATE: 'four' is not a shorthand"):
        rankmap.memory()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"machine": 4}, TypeError), ({"mask": 0}, TypeError), ({"used": -1}, ValueError)],
)
def test_wrong_arguments(arguments, error):
    ((name, value),) = arguments.items()
    with (
        pytest.raises(error, match=f"{name} is {value}"),
        simulate(**{"machine": "8GB", **arguments}),
    ):
        pass
