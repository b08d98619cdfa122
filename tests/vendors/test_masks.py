import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmap import NoDeviceError
from rankmap._core.records import Gpu, Node
from tests.driver.records import AMD, NVIDIA, UUIDS, indexes, view


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        ("3,1", [3, 1]),
        (" 3, 1", [3, 1]),
        ("3,1,", [3, 1]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,2,-1,1", [0, 2]),
        ("0,2,9,1", [0, 2]),
        ("1x,2", [1, 2]),
        ("+1,02", [1, 2]),
        ("1,,2", [1]),
        (UUIDS[1], [1]),
        (f"{UUIDS[3]},{UUIDS[0]}", [3, 0]),
        ("GPU-d3,GPU-ab", [3, 1]),
        ("GPU-c2,GPU-a,GPU-d3", [2]),
        ("GPU-c2,GPU-ff,GPU-d3", [2]),
    ],
)
def test_cuda_mask(mask, visible):
    assert indexes(NVIDIA, CUDA_VISIBLE_DEVICES=mask) == visible


def test_no_mask_shows_all_and_the_container_variable_is_no_mask():
    assert indexes(NVIDIA, NVIDIA_VISIBLE_DEVICES="2") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ("7", "n01 has 4, numbered 0 to 3"),
        ("1,2,1", "repeated"),
        ("all", "'all' is neither a number nor a UUID"),
        ('"0,1"', "neither a number nor a UUID"),
        ("GPU-a", "GPU-a starts no single UUID"),
        ("MIG-aa", "starts no single UUID"),
        ("\N{ARABIC-INDIC DIGIT ONE}", "neither a number nor a UUID"),
    ],
)
def test_a_mask_that_hides_everything_by_mistake(mask, cause):
    with pytest.raises(NoDeviceError) as caught:
        view(NVIDIA, CUDA_VISIBLE_DEVICES=mask)
    assert f"CUDA_VISIBLE_DEVICES={mask} hides every GPU" in str(caught.value)
    assert cause in str(caught.value)
    assert 'set it to "" to run on the CPU' in str(caught.value)


def test_ignored_entries_are_reported():
    assert "ignores 2" in view(NVIDIA, CUDA_VISIBLE_DEVICES="0,2,9,1").ignored
    assert view(NVIDIA, CUDA_VISIBLE_DEVICES="3,1,").ignored == ""


@pytest.mark.parametrize(
    ("driver", "mask", "visible"),
    [
        (580, "MIG-b,MIG-a", ["MIG-b", "MIG-a"]),
        (550, "MIG-b,MIG-a", ["MIG-b"]),
        (580, f"MIG-{UUIDS[0]}/2/0", ["MIG-b"]),
        (580, UUIDS[0], ["MIG-a"]),
    ],
)
def test_slices(driver, mask, visible):
    slices = [("MIG-a", "1/0"), ("MIG-b", "2/0")]
    gpus = tuple(Gpu("cuda", 0, uuid, "H100", "", False, UUIDS[0], ids) for uuid, ids in slices)
    seen = view(Node(gpus, kind="cuda", release=driver), CUDA_VISIBLE_DEVICES=mask)
    assert [gpu.uuid for gpu in seen.gpus] == visible


@pytest.mark.parametrize(
    ("rocr", "hip", "cuda", "visible"),
    [
        ("0,3,4,7", "0,1", None, [0, 3]),
        ("0,3,4,7", None, "3,2", [7, 4]),
        ("0,3,4,7", "1", "2", [3]),
        (" 2 , 1", None, None, [2, 1]),
        ("2,1,2,3", None, None, [2, 1]),
        ("2,x,3", None, None, [2]),
        ("gpu-A5,0", None, None, [5, 0]),
        ("1,GPU-a,2", None, None, [1]),
        (None, "2,1,2,3", None, [2, 1, 3]),
        (None, "2, 1", None, [2]),
        ("", None, None, []),
        (None, "1", "", [1]),
        (None, '"1,0"', None, [1, 0]),
        (None, None, ' "1" ', [1]),
        (None, '""', None, list(range(8))),
        (None, '""', "1", [1]),
        (None, "", "1", []),
        (None, "0,,1", None, [0]),
        ("0,", None, None, [0]),
        ("-0,4294967297", None, None, [0, 1]),
        ("0,1,2,3,4,5,6,7,,", None, None, list(range(8))),
    ],
)
def test_amd_masks(rocr, hip, cuda, visible):
    given = {"ROCR": rocr, "HIP": hip, "CUDA": cuda}
    env = {f"{name}_VISIBLE_DEVICES": mask for name, mask in given.items() if mask is not None}
    assert indexes(AMD, **env) == visible


@pytest.mark.parametrize("mask", ["0,,1", "0,,", "0, ", '"0"'])
def test_rocr_masks_with_which_rocm_finds_nothing(mask):
    with pytest.raises(NoDeviceError, match="hides every GPU"):
        view(AMD, ROCR_VISIBLE_DEVICES=mask)


def test_hip_knows_a_gpu_whose_id_is_0_as_xx():
    nameless = AMD.gpus[2]._replace(uuid=f"GPU-{0:016}/renderD130", parent=f"GPU-{0:016}")
    node = AMD._replace(gpus=(*AMD.gpus[:2], nameless))
    assert indexes(node, HIP_VISIBLE_DEVICES="0,GPU-XX,1") == [0, 2, 1]
    assert indexes(node, ROCR_VISIBLE_DEVICES="0,GPU-XX,1") == [0]


def test_two_amd_masks_that_cancel_out_are_both_named():
    with pytest.raises(NoDeviceError, match=r"CUDA_VISIBLE_DEVICES=1 .* ROCR_VISIBLE_DEVICES=1"):
        view(AMD, ROCR_VISIBLE_DEVICES="1", CUDA_VISIBLE_DEVICES="1")


PIECES = st.sampled_from([*"0123789,,,- +x/", "GPU-", "MIG-", "MIG-GPU-", "a", "9" * 5000, *UUIDS])
MASKS = st.text() | st.lists(PIECES, max_size=8).map("".join)


@given(st.sampled_from([NVIDIA, AMD]), MASKS, st.none() | MASKS)
def test_no_mask_crashes_the_parser(node, mask, rocr):
    env = {"CUDA_VISIBLE_DEVICES": mask} | ({} if rocr is None else {"ROCR_VISIBLE_DEVICES": rocr})
    try:
        gpus = view(node, **env).gpus
    except NoDeviceError as error:
        assert "hides every GPU" in str(error)
        assert str(error).replace("\n", "").isprintable()
    else:
        assert len(set(gpus)) == len(gpus)
        assert set(gpus) <= set(node.gpus)
