"""The settings of torch's allocator, as the rules of our model of it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rankmap._core.records import MIB
from rankmap._core.text import setting
from rankmap._frameworks.pools import TorchRules

# torch reads only the first of these that is set. Older releases know only some of them.
VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_POWERS = 16  # of two, from 1 MiB on, that may each have their own rounding


def rules_in_snapshot(snapshot: Mapping[str, Any]) -> TorchRules:
    """Of an allocator that has started, whose settings the program may have changed."""
    settings = snapshot["allocator_settings"]
    most = settings.get("max_split_size", -1)
    large = _entries(settings.get(VARIABLES[0], "")).get("large_segment_size_mb")
    return TorchRules(
        settings["expandable_segments"],
        math.inf if most < 0 else most,
        tuple(settings.get("roundup_power2_divisions", {"1": 0}).values()),
        int(large) * MIB if large else TorchRules.large_segment,
    )


def rules_in(env: Mapping[str, str]) -> TorchRules:
    """Of an allocator that has yet to start. CUDA's own pool grows as expandable segments do."""
    name = next((each for each in VARIABLES if each in env), "")
    entries = _entries(env.get(name, ""))
    expandable = {"True": True, "False": False}.get(entries.get("expandable_segments", "False"))
    try:
        if expandable is None:
            raise ValueError("expandable_segments must be True or False")
        most, large = (entries.get(f"{key}_size_mb") for key in ("max_split", "large_segment"))
        return TorchRules(
            expandable or entries.get("backend") == "cudaMallocAsync",
            int(most) * MIB if most else math.inf,
            _divisions(entries.get("roundup_power2_divisions", "0")),
            int(large) * MIB if large else TorchRules.large_segment,
        )
    except (ValueError, IndexError) as error:
        raise ValueError(f"torch would refuse {setting(name, env[name])}: {error}.") from None


def _entries(text: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+):(\[.*?\]|[^,]*)", "".join(text.split())))


def _divisions(text: str) -> tuple[int, ...]:
    """From "4", or from a list by sizes in MiB, such as "[256:1,512:2,>:8]"."""
    if not text.startswith("["):
        return (int(text),) * _POWERS
    divisions, last = [0] * _POWERS, -1
    for entry in text.strip("[]").split(","):
        size, value = entry.split(":")
        power = min(int(size).bit_length(), _POWERS) - 1 if size != ">" else _POWERS - 1
        first = last + 1 if size == ">" or last < 0 else power
        divisions[first : power + 1] = [int(value)] * (power + 1 - first)
        last = power
    return tuple(divisions)
