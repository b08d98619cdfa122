"""Size a model or its training, place it on a rank's GPUs, or shard it across ranks.

All but `parse_devices` need the `models` extra, which is imported on first use.
"""

from rankmap.models._devices import parse_devices
from rankmap.models._dry_run import dry_run
from rankmap.models._placement import Placement, plan_placement
from rankmap.models._shard import shard
from rankmap.models._size import size_of
from rankmap.models._training import Training

__all__ = [
    "Placement",
    "Training",
    "dry_run",
    "parse_devices",
    "plan_placement",
    "shard",
    "size_of",
]
