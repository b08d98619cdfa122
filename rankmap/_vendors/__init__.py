"""The makers of GPUs. Each is one folder behind `Vendor`, and one line in `VENDORS`.

Other folders import from this file alone.
"""

from collections.abc import Mapping, Sequence

from rankmap._core.records import Node, VisibleGpus
from rankmap._vendors.amd import Amd
from rankmap._vendors.base import TOO_FULL, Vendor, cannot_bind, joined, taken
from rankmap._vendors.intel import Intel
from rankmap._vendors.nvidia import Nvidia

__all__ = ["DEFAULT", "TOO_FULL", "VENDORS", "Vendor", "cannot_bind", "joined", "taken"]

# It stands for a node with no driver and for a shorthand such as 4x80GiB, and its mask is the one
# that people set to keep a program off any GPU.
DEFAULT = Nvidia()
VENDORS: list[Vendor] = [Amd(), Intel(), DEFAULT]  # in any order


def of(kind: str) -> Vendor:
    """The vendor of a GPU's or a node's `kind`."""
    for vendor in VENDORS:
        if vendor.kind == kind:
            return vendor
    return DEFAULT


def by_precedence() -> list[Vendor]:
    return sorted(VENDORS, key=lambda vendor: (-vendor.precedence, vendor.kind))


def survey(without: Sequence[Vendor] = ()) -> Node:
    """This machine's GPUs. No vendor's runtime is started in this process."""
    vendors = [vendor for vendor in by_precedence() if vendor not in without]
    for vendor in vendors:
        if node := vendor.survey():
            return node
    found = Node()
    for vendor in vendors:
        if found.gpus or not (node := vendor.last_resort()):
            continue
        # An integrated GPU must not hide that the driver of the real card is broken.
        if not found.fault or any(not gpu.integrated for gpu in node.gpus):
            found = node
    return found


def possible() -> list[Vendor]:
    """The vendors that this machine may turn out to be for. No driver is asked."""
    found: list[Vendor] = []
    for vendor in by_precedence():
        if vendor.may_be_here():
            if found and found[-1].is_surely_here():
                break
            found.append(vendor)
    return found


def hidden_from_all(env: Mapping[str, str]) -> VisibleGpus | None:
    """The answer where the settings hide all that may be here, so that no driver need be asked."""
    hiding = [mask for mask in DEFAULT.masks(env) if mask.hides_all]
    if not hiding:
        return None
    for vendor in possible():
        variables = hiding[0].variable, vendor.labels.mask
        hides = any(m.hides_all and m.variable in variables for m in vendor.masks(env))
        if not hides or vendor.has_started():
            return None
    return hiding[0].nothing_visible()


def left_out(env: Mapping[str, str]) -> dict[Vendor, VisibleGpus]:
    """The vendors that a survey may skip because their GPUs are hidden, each with that answer."""
    return {
        vendor: mask.nothing_visible()
        for vendor in by_precedence()
        if vendor.is_skipped_when_hidden
        for mask in reversed(vendor.masks(env))
        if mask.hides_all and vendor.may_be_here() and not vendor.has_started()
    }
