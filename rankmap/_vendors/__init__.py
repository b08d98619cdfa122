"""The makers of GPUs. Each is one folder behind `Vendor`, and one line in `VENDORS`."""

from collections.abc import Mapping, Sequence

from rankmap._core.records import Node, VisibleGpus
from rankmap._vendors.amd import Amd
from rankmap._vendors.base import Vendor
from rankmap._vendors.intel import Intel
from rankmap._vendors.nvidia import Nvidia

# A node is the first one's whose driver it has. The first also stands for a node with no driver.
VENDORS: list[Vendor] = [
    Nvidia(),
    Amd(),
    Intel(),
]


def of(kind: str) -> Vendor:
    """The vendor of a GPU's or a node's `kind`."""
    for vendor in VENDORS:
        if vendor.kind == kind:
            return vendor
    return VENDORS[0]


def survey(without: Sequence[Vendor] = ()) -> Node:
    """This machine's GPUs. No vendor's runtime is started in this process."""
    vendors = [vendor for vendor in VENDORS if vendor not in without]
    for vendor in vendors:
        if node := vendor.survey():
            return node
    found = Node()
    for vendor in vendors:
        node = None if found.gpus else vendor.last_resort()
        # An integrated GPU must not hide that the driver of the real card is broken.
        if node and (not found.fault or not all(gpu.integrated for gpu in node.gpus)):
            found = node
    return found


def possible() -> list[Vendor]:
    """The vendors that this machine may turn out to be for. No driver is asked."""
    found: list[Vendor] = []
    for vendor in VENDORS:
        if vendor.may_be_here():
            if found and found[-1].is_surely_here():
                break
            found.append(vendor)
    return found


def hidden_from_all(env: Mapping[str, str]) -> VisibleGpus | None:
    """The answer where the settings hide all that may be here, so that no driver need be asked."""
    hiding = [mask for mask in VENDORS[0].masks(env) if mask.hides_all]
    if not hiding:
        return None
    for vendor in possible():
        variables = hiding[0].variable, vendor.labels.mask
        hides = any(m.hides_all and m.variable in variables for m in vendor.masks(env))
        if not hides or vendor.has_started():
            return None
    return hiding[0].nothing_visible()


def hidden_from_the_last(env: Mapping[str, str]) -> VisibleGpus | None:
    """The answer where the last vendor's GPUs are hidden, if the others turn out to have none."""
    last = VENDORS[-1]
    hiding = [mask for mask in last.masks(env) if mask.hides_all]
    is_hidden = hiding and last.may_be_here() and not last.has_started()
    return hiding[0].nothing_visible() if is_hidden else None
