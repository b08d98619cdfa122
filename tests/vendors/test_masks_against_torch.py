"""torch has a parser of CUDA_VISIBLE_DEVICES too, which its authors held against real drivers."""

import os
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rankmap import NoDeviceError
from tests.driver.records import NVIDIA, UUIDS, indexes

pytestmark = pytest.mark.torch

NUMBERS = [*"01237", "-1", "+1", "02", " 3", "1 ", "1x", "2.5", "x", "", "GPU-c2", "NoDevFiles"]
PREFIXES = [*UUIDS, "GPU-aa", "GPU-a", "GPU-c", "GPU-ff", "GPU-", "gpu-c2", "1", ""]
MASKS = st.lists(st.sampled_from(NUMBERS), max_size=5) | st.lists(
    st.sampled_from(PREFIXES), max_size=4
)


def torchs(mask):
    from torch.cuda import _parse_visible_devices, _transform_uuid_to_ordinals

    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=mask):
        entries = _parse_visible_devices()
    if entries and isinstance(entries[0], str):
        return _transform_uuid_to_ordinals(entries, UUIDS)
    # As torch's device count does, stop at a number that is too high.
    return entries[: next((n for n, each in enumerate(entries) if each >= len(UUIDS)), None)]


def ours(mask):
    try:
        return indexes(NVIDIA, CUDA_VISIBLE_DEVICES=mask)
    except NoDeviceError:
        return []


@settings(max_examples=1000)
@given(MASKS)
@example(["1", "2", "1"])
@example(["GPU-c", UUIDS[2]])
def test_both_see_the_same_gpus(entries):
    mask = ",".join(entries)
    if ours(mask) != torchs(mask):
        # torch looks for repeats before it knows which GPUs exist, so it finds them even after the
        # entry that ends the list. NVIDIA's guide says that nothing after that entry counts.
        assert torchs(mask) == []
        assert ours(mask) == torchs(",".join(entries[: len(ours(mask)) + 1])) != []
