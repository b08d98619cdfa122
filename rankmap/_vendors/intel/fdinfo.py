"""What processes hold of an Intel card, from DRM's fdinfo (the kernel's drm-usage-stats.rst).

It needs no privilege, but shows only this user's processes. i915 and xe have it from Linux 6.8.
"""

import re
from collections import Counter, defaultdict

from rankmap._core import files

# i915 calls a tile's memory "local", and xe "vram".
_MEMORY = re.compile(
    r"^drm-(?:total|resident)-(?:local|vram)([0-9]{1,3}):\s+([0-9]{1,18})(?: ([KMG])iB)?$", re.M
)
_SHIFTS = {"": 0, "K": 10, "M": 20, "G": 30}


def holders(address: tuple[int, ...]) -> dict[int, Counter[int]]:
    """By pid, and then by tile, the bytes on the card at a PCI address."""
    if not address:
        return {}
    card = "{:04x}:{:02x}:{:02x}.{:x}".format(*address)
    held: dict[int, Counter[int]] = defaultdict(Counter)
    clients = set()
    for pid in files.numbered_names("/proc"):
        for descriptor in files.names(f"/proc/{pid}/fdinfo"):
            text = files.read(f"/proc/{pid}/fdinfo/{descriptor}") or ""
            client = re.search(r"^drm-client-id:\s+([0-9]+)$", text, re.M)
            # After a dup or a fork, several descriptors show one client.
            if client and client[1] not in clients and re.search(rf"drm-pdev:\s+{card}", text):
                clients.add(client[1])
                if tiles := _by_tile(text):
                    held[pid].update(tiles)
    return dict(held)


def _by_tile(text: str) -> dict[int, int]:
    """A buffer that isn't resident yet will take its room when it is used."""
    sizes: dict[int, int] = defaultdict(int)
    for tile, number, unit in _MEMORY.findall(text):
        sizes[int(tile)] = max(sizes[int(tile)], int(number) << _SHIFTS[unit])
    return sizes
