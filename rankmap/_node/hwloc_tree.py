"""The objects in the XML that hwloc's `lstopo` saves, formats 1 to 3, read in bounded time."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from rankmap._core import files
from rankmap._node import pci
from rankmap._node.recorded import MAX_THREADS

MAX_DEPTH = 200
MAX_ELEMENTS = 500_000  # a node of 4,096 threads has about 20,000


def number(text: str, what: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,20}\s*", text):
        raise ValueError(f"{what} is {text[:40]!r}, not a whole number")
    return int(text)


class Part:
    """One object, which knows its parent."""

    def __init__(self, element: Element, parent: "Part | None") -> None:
        self.element, self.parent = element, parent
        self.get = element.attrib.get
        self.type, self.name = self.get("type", ""), self.get("name", "")
        self.children = [Part(child, self) for child in element.iterfind("object")]

    def walk(self) -> Iterator["Part"]:
        pending = [self]
        while pending:
            part = pending.pop()
            yield part
            pending += reversed(part.children)

    def above(self) -> Iterator["Part"]:
        part = self.parent
        while part:
            yield part
            part = part.parent

    def nearest(self, *types: str) -> "Part | None":
        return next((part for part in self.above() if part.type in types), None)

    @cached_property
    def info(self) -> dict[str, str]:
        entries = self.element.iterfind("info")
        return {each.get("name", ""): each.get("value", "")[:1000] for each in entries}

    def number(self, key: str) -> int:
        return number(self.get(key, "0"), f"a {self.type[:40]!r} object's {key}")

    def threads(self, key: str) -> frozenset[int] | None:
        """A bitmap such as `0x000000ff,,0x1`. None if it is missing."""
        if (text := self.get(key)) is None:
            return None
        words = text.replace("0xf...f", ",".join(["ffffffff"] * 128), 1).split(",")
        if len(words) * 32 > MAX_THREADS:
            raise ValueError(f"a {key} has more than the limit of {MAX_THREADS:,} threads")
        if not all(re.fullmatch(r"\s*(0x)?[0-9a-f]{0,8}\s*", word, re.I) for word in words):
            raise ValueError(f"{key} is {text[:40]!r}, not a bitmap")
        values = (int(word.strip().lower().removeprefix("0x") or "0", 16) for word in words[::-1])
        return files.cpu_bitmap(values, 32)

    @cached_property
    def near(self) -> frozenset[int]:
        """Its threads, or for a device those of the first object above it that has any."""
        own = self.threads("cpuset")
        if own is None and self.parent:
            return self.parent.near
        return own or frozenset()

    @property
    def address(self) -> str:
        return pci.address_of(self.get("pci_busid", ""))

    @cached_property
    def pci_ids(self) -> tuple[int, int, int]:
        """Its class, vendor and device."""
        pattern = r"\s*([0-9a-f]{4}) \[([0-9a-f]{4}):([0-9a-f]{4})\]"
        found = re.match(pattern, self.get("pci_type", ""), re.I)
        return (int(found[1], 16), int(found[2], 16), int(found[3], 16)) if found else (0, 0, 0)


def bandwidths(root: Element) -> Iterator[tuple[str, str, int]]:
    """From each matrix of bandwidths between devices: two objects' `gp_index`, and the MB/s."""
    for matrix in (*root.iterfind("distances2"), *root.iterfind("distances2hetero")):
        if matrix.get("name", "").endswith("Bandwidth") and matrix.get("indexing") != "os":
            indexes, values = (
                " ".join(each.text or "" for each in matrix.iterfind(tag)).split()
                for tag in ("indexes", "u64values")
            )
            if len(values) != len(indexes) ** 2:
                raise ValueError(f"a matrix of {len(indexes)} objects has {len(values)} values")
            names = [index.rpartition(":")[2] for index in indexes]
            for place, value in enumerate(values):
                one, other = divmod(place, len(names))
                if one != other and value != "0":
                    yield names[one], names[other], min(number(value, "a bandwidth"), 1 << 32)


def parse(text: str) -> Element:
    """It fetches nothing. Any fault, or a first element but `topology`, is a ValueError."""
    parser, builder = expat.ParserCreate(), TreeBuilder()
    depth = elements = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, elements
        depth, elements = depth + 1, elements + 1
        if elements == 1 and tag != "topology":
            raise ValueError(f"it is XML, but not hwloc's: it starts with {tag[:40]!r}")
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        if elements > MAX_ELEMENTS:
            raise ValueError(f"it has more than the limit of {MAX_ELEMENTS:,} elements")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse_entities(name: str, *_: object) -> NoReturn:
        raise ValueError(f"it declares or uses entities ({name[:40]!r}), which hwloc never does")

    def refuse_defaults(*_: object) -> NoReturn:
        raise ValueError("it declares attributes, which hwloc never does")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entities
    parser.AttlistDeclHandler = refuse_defaults
    try:
        parser.Parse(text, False)
    except expat.ExpatError as error:
        raise ValueError(f"it is not well-formed XML ({error})") from None
    try:
        parser.Parse("", True)
    except expat.ExpatError as error:
        raise ValueError(f"it is cut short ({error})") from None
    return builder.close()
