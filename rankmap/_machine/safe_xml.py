"""Parsing XML from anywhere, in bounded time and memory. Nothing that it names is fetched."""

from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

MAX_DEPTH = 200
MAX_ELEMENTS = 500_000  # a node of 4,096 threads has about 20,000


def parse(text: str, root: str, owner: str) -> Element:
    """Any fault is a ValueError, and so is a first element other than `root`."""
    parser, builder = expat.ParserCreate(), TreeBuilder()
    depth = elements = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, elements
        depth, elements = depth + 1, elements + 1
        if elements == 1 and tag != root:
            raise ValueError(f"it is XML, but not {owner}'s: it starts with {tag[:40]!r}")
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
        raise ValueError(f"it declares or uses entities ({name[:40]!r}), which {owner} never does")

    def refuse_defaults(*_: object) -> NoReturn:
        raise ValueError(f"it declares attributes, which {owner} never does")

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
