import operator
import pickle

import pytest

import rankmap
from rankmap.testing import simulate
from tests.cluster import BIN, on_nodes
from tests.driver.hardware import uuid_of

ASK = """
    device = rankmap.physical_device(comm)
    report([device.physical_index, device.ordinal])
"""
WITHOUT_LAUNCHER = "for name in list(os.environ):\n    if 'LOCAL' in name: del os.environ[name]\n"


@pytest.mark.any_mpi
@pytest.mark.parametrize(
    ("gpus", "env", "expected"),
    [
        (1, {}, [[0, 0], [0, 0]]),
        (2, {"CUDA_VISIBLE_DEVICES": "1,0"}, [[1, 0], [0, 1]]),
        (2, {"CUDA_VISIBLE_DEVICES": uuid_of(1)}, [[1, 0], [1, 0]]),
        (4, {"SLURM_LOCALID": "0"}, [[0, 0], [1, 1], [2, 2], [3, 3]]),
    ],
    ids=["one GPU", "reversed mask", "UUID mask", "inherited SLURM_LOCALID"],
)
def test_each_ranks_gpu(cluster, gpus, env, expected):
    assert cluster.nvidia(gpus).job(len(expected), ASK, env=env) == expected
    assert cluster.log("cuInit") == []


@pytest.mark.any_mpi
def test_a_sub_communicator_gives_the_worlds_device(cluster):
    code = "report(rankmap.physical_device(comm.Split(rank // 2)).physical_index)"
    assert cluster.nvidia(4).job(4, code) == [0, 1, 2, 3]


@pytest.mark.any_mpi
def test_under_a_known_launcher_one_rank_may_ask_alone(cluster):
    code = "report(rankmap.physical_device(comm).physical_index if rank else None)"
    assert cluster.nvidia(2).job(2, code) == [None, 1]


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ({"through": ["env", "-u", "MPI_LOCALRANKID", "-u", "MPI_LOCALNRANKS"]}, "MPI"),
        ({"before": WITHOUT_LAUNCHER}, "MPI_LOCALRANKID"),
    ],
    ids=["never had any", "removed them"],
)
def test_with_no_launcher_variables_the_world_is_needed_once(cluster, options, source):
    code = """
        half = comm.Split(rank // 2)
        early = [failure(rankmap.physical_device, c) for c in (None, half)]
        device = rankmap.physical_device(comm)
        assert rankmap.physical_device() == rankmap.physical_device(half) == device
        report([device.physical_index, device.reason, early])
    """
    results = cluster.nvidia(2, nodes=2).job(4, code, launcher=on_nodes(2, 2, True), **options)
    assert [index for index, _, _ in results] == [0, 0, 1, 1]
    for _, reason, early in results:
        assert f"({source})" in reason
        assert all(error.startswith("LauncherError") and "local_rank=" in error for error in early)


def test_gforker_sets_no_local_rank(cluster):
    results = cluster.nvidia(2).job(2, ASK, launcher=[BIN / "mpiexec.gforker"])
    assert results == [[0, 0], [1, 1]]


def test_what_a_device_says_of_itself(cluster):
    code = """
        d = rankmap.physical_device(local_rank=3)
        visible = [[each.physical_index, each.ordinal] for each in rankmap.visible_devices()]
        report([str(d), d.uuid, d.kind, d.pci_bus_id, d.reason, d.simulated, visible])
    """
    assert cluster.nvidia(4).python(code, CUDA_VISIBLE_DEVICES="2,3") == [
        "GPU 3 (NVIDIA H100, cuda:1)",
        uuid_of(3),
        "cuda",
        "00000000:1D:00.0",
        "local rank 3 (local_rank=) % 2 GPUs in CUDA_VISIBLE_DEVICES=2,3",
        False,
        [[2, 0], [3, 1]],
    ]


@pytest.mark.parametrize("mask", [None, "", "-1", "NoDevFiles"])
def test_the_cpu_device(cluster, mask):
    code = """
        d = rankmap.physical_device()
        assert rankmap.visible_devices() == ()
        errors = [failure(getattr, d, name) for name in ("physical_index", "ordinal")]
        report([d.kind, d.reason, *errors, failure(rankmap.physical_device, require_gpu=True)])
    """
    if mask is None:
        kind, reason, *errors = cluster.python(code)
    else:
        kind, reason, *errors = cluster.nvidia(2).python(code, CUDA_VISIBLE_DEVICES=mask)
    assert kind == "cpu"
    assert ("no GPU" if mask is None else "hides every GPU") in reason
    assert all(error.startswith("NoDeviceError") and reason in error for error in errors)


def test_masks_are_read_afresh_and_never_edited(cluster):
    code = """
        seen = []
        for mask in ("1", "0", "7"):
            os.environ["CUDA_VISIBLE_DEVICES"] = mask
            before = dict(os.environ)
            seen.append(failure(lambda: seen.append(rankmap.physical_device().physical_index)))
            failure(rankmap.nbytes_avail_mapper)
            assert os.environ == before
        report(seen)
    """
    *answers, error = cluster.nvidia(2).python(code)
    assert answers == [1, "no error", 0, "no error"]
    assert error.startswith("NoDeviceError: CUDA_VISIBLE_DEVICES=7 hides every GPU")


def test_a_device_is_a_frozen_picklable_value_and_no_number():
    with simulate("2x8GiB", mask="1,0"):
        first, second = rankmap.visible_devices()
    with simulate("2x8GiB"):
        assert rankmap.visible_devices() == (second, first)
    copy = pickle.loads(pickle.dumps(first))
    assert (copy, copy.ordinal, copy.reason) == (first, 0, first.reason)
    assert len({first, copy, second}) == 2
    with pytest.raises(AttributeError, match="cannot assign"):
        first.uuid = second.uuid
    for convert in (int, operator.index):
        with pytest.raises(TypeError):
            convert(first)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"local_rank": -1}, ValueError, "local_rank is -1"),
        ({"local_rank": "1"}, TypeError, "local_rank is '1'"),
        ({"local_rank": True}, TypeError, "local_rank is True"),
        ({"comm": 0}, TypeError, "comm is 0"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        rankmap.physical_device(**arguments)
