import numpy
import pytest
import torch

import rankmap
from rankmap.models import parse_devices
from rankmap.testing import simulate


@pytest.fixture(autouse=True)
def three_of_four_gpus():
    with simulate("4x8GiB", mask="3,2,0"):
        yield


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("auto", [3, 2, 0]),
        ("cpu", ["cpu"]),
        ("cuda", [3]),
        ("cuda:1", [2]),
        (0, [3]),
        (numpy.int64(2), [0]),
        ("0,1", [3, 2]),
        ("0, CUDA:1,", [3, 2]),
        (torch.device("cuda", 2), [0]),
        (torch.device("cuda"), [3]),
        (torch.device("cpu"), ["cpu"]),
        ([2, "cuda:0", torch.device("cuda:2"), " CPU "], [0, 3, "cpu"]),
    ],
)
def test_what_people_type(spec, expected):
    assert [
        d.kind if d.kind == "cpu" else d.physical_index for d in parse_devices(spec)
    ] == expected


def test_a_device_is_found_again_by_its_uuid():
    device = rankmap.visible_devices()[0]
    with simulate("4x8GiB"):
        assert [(each, each.ordinal) for each in parse_devices([device])] == [(device, 3)]


@pytest.mark.any_mpi
def test_a_bare_cuda_is_the_ranks_own_gpu(cluster):
    code = "report([d.ordinal for d in rankmap.models.parse_devices('cuda', comm)])"
    assert cluster.nvidia(2).job(2, code) == [[0], [1]]


def test_with_no_gpu():
    with simulate("0x8GiB"):
        assert [device.kind for device in parse_devices("auto")] == ["cpu"]
        for spec in ("cuda", 0):
            with pytest.raises(rankmap.NoDeviceError, match="no GPU"):
                parse_devices(spec)


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ("banana", ValueError, "'banana' is not a device.\nUse \"auto\""),
        (-1, ValueError, "is -1"),
        ("cuda:-1", ValueError, "is -1"),
        ("cuda:9", ValueError, "no cuda:9: this process sees 3 GPUs in CUDA_VISIBLE_DEVICES=3,2,0"),
        (3, rankmap.NoDeviceError, "from 0 to 2"),
        (torch.device("meta"), ValueError, "'meta'"),
        (" , ", ValueError, "names no device"),
        ([], ValueError, "names no device"),
        (True, TypeError, "True"),
        (1.0, TypeError, "1.0, a float"),
        (None, TypeError, "None"),
    ],
)
def test_wrong_specs(spec, error, message):
    with pytest.raises(error, match=message):
        parse_devices(spec)
