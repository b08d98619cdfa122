"""Size a model, place it on the GPUs that a rank really has, or shard it across ranks.

All but `parse_devices` need the `models` extra, which is imported on first use.
"""

from rankmap.models._devices import parse_devices
from rankmap.models._placement import Placement, plan_placement
from rankmap.models._shard import shard
from rankmap.models._size import size_of

__all__ = ["Placement", "parse_devices", "plan_placement", "shard", "size_of"]
