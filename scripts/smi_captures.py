"""Read what `nvidia-smi -q` printed on a real machine, as text or as XML."""

import re
import xml.etree.ElementTree as ET
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
_SECTION = re.compile(r"^# (\w+) :: (.*)\n# \$ .*\n#+\n", re.M)


class Device(NamedTuple):
    """A card, or a MIG slice of one."""

    uuid: str  # "" if the capture doesn't give it
    name: str
    memory: dict[str, int]  # total, free and used
    holders: list[int | None]  # each compute process's bytes, or None where the driver won't say
    instance: str = ""  # a slice's GPU instance


class Capture(NamedTuple):
    """One moment of a machine with one card."""

    title: str
    driver: str  # "" if the capture doesn't give it
    card: Device
    slices: list[Device]
    exclusive: bool


def from_xml(path: Path) -> list[Capture]:
    """A file of `nvidia-smi -q -x`, as in telegraf's test data."""
    return [_capture(path.name, ET.parse(path).getroot(), [])]


def from_text(path: Path) -> list[Capture]:
    """A file of nvidia_gpu_exporter's, which has the machine both idle and under load."""
    parts = _SECTION.split(path.read_text(errors="replace"))[1:]
    rows = list(zip(parts[::3], parts[1::3], parts[2::3], strict=True))
    listing = "".join(text for _, title, text in rows if title == "list (-L)")
    slices = re.findall(r"^ +(MIG \S+) .*UUID: (\S+)\)", listing, re.M)
    return [
        _capture(f"{path.stem}, {state}", _as_xml(text), slices)
        for state, title, text in rows
        if title == "query (-q)"
    ]


def _as_xml(text: str) -> ET.Element:
    """The indented form as a tree, with the XML form's names for all that `_capture` reads."""
    renamed = {"gpu_uuid": "uuid", "shared_fb_memory_usage": "fb_memory_usage"}
    renamed |= {"used_gpu_memory": "used_memory", "process_id": "pid"}
    root = ET.Element("log")
    above = [(-1, root)]
    for line in filter(str.strip, text.splitlines()):
        depth, (label, _, value) = len(line) - len(line.lstrip()), line.partition(" : ")
        tag = label.strip().lower().replace(" ", "_")
        tag = "gpu" if re.match(r"GPU [0-9A-F]{8}:", line) else renamed.get(tag, tag)
        while above[-1][0] >= depth:
            above.pop()
        element = ET.SubElement(above[-1][1], tag)
        element.text = value.strip()
        above.append((depth, element))
    for processes in root.findall("gpu/processes"):
        # Here a process is a run of lines, from its GPU instance to the next one's.
        lines, processes[:] = list(processes), []
        for each in lines:
            if each.tag == "gpu_instance_id":
                process = ET.SubElement(processes, "process_info")
            process.extend([each, *each])
    return root


def _capture(title: str, log: ET.Element, listed: list[tuple[str, str]]) -> Capture:
    """`listed` has the slices' names and UUIDs, which only `nvidia-smi -L` gives."""
    (gpu,) = log.findall("gpu")
    name = gpu.findtext("product_name")
    # NVML's list of compute processes lacks those that only draw.
    computing = [each for each in gpu.iter("process_info") if "C" in each.findtext("type")]

    def holders(processes: list[ET.Element]) -> list[int | None]:
        return [_bytes(each.findtext("used_memory")) for each in processes]

    def ids(element: ET.Element) -> tuple[str, str]:
        return element.findtext("gpu_instance_id"), element.findtext("compute_instance_id")

    slices = []
    for place, part in enumerate(gpu.iter("mig_device")):
        profile, uuid = listed[place] if listed else ("MIG", "")
        on_it = holders([each for each in computing if ids(each) == ids(part)])
        slices.append(Device(uuid, f"{name} {profile}", _memory(part), on_it, ids(part)[0]))
    card = Device(gpu.findtext("uuid"), name, _memory(gpu), holders(computing))
    driver = log.findtext("driver_version", "").partition(" ")[0]
    return Capture(title, driver, card, slices, gpu.findtext("compute_mode") == "Exclusive_Process")


def _memory(device: ET.Element) -> dict[str, int]:
    names = "total", "free", "used"
    return {name: _bytes(device.findtext(f"fb_memory_usage/{name}")) for name in names}


def _bytes(text: str) -> int | None:
    return int(text.split()[0]) * MIB if text.endswith(" MiB") else None
