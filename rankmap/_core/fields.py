"""Reading the values of a JSON document that someone may have edited."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rankmap._core.records import MOST_BYTES
from rankmap._core.text import plain

_T = TypeVar("_T")
_Word = TypeVar("_Word", bound=str)
_NUMBER = re.compile(r"\s*\+?([0-9]{1,20})(?:\.0*)?\s*")


class Field:
    """A value in the document, which knows its own path for the sake of errors."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.value, self._path = value, path

    def wrong(self, expected: str) -> ValueError:
        kinds: dict[type, str] = {dict: "an object", list: "a list"}
        shown = kinds.get(type(self.value)) or json.dumps(self.value)
        return ValueError(f"{self._path or 'the document'} is {shown[:40]}, not {expected}")

    def __getitem__(self, key: str) -> "Field":
        if not isinstance(self.value, dict):
            raise self.wrong("an object")
        path = f"{self._path}.{key}".lstrip(".")
        if key not in self.value:
            raise ValueError(f"{path} is missing")
        return Field(self.value[key], path)

    def get(self, key: str, default: Any) -> "Field":
        """For a key that files from earlier releases lack."""
        if isinstance(self.value, dict) and key not in self.value:
            return Field(default, key)
        return self[key]

    def items(self, most: int) -> list["Field"]:
        if not isinstance(self.value, list) or len(self.value) > most:
            raise self.wrong(f"a list of at most {most} items")
        return [Field(item, f"{self._path}[{place}]") for place, item in enumerate(self.value)]

    def number(self, most: int = MOST_BYTES, least: int = 0) -> int:
        value = self.value
        if isinstance(value, str) and (digits := _NUMBER.fullmatch(value)):
            value = int(digits[1])
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(f"a whole number from {least} to {most}")
        return value

    def real(self, most: float) -> float:
        if type(self.value) not in (int, float) or not 0 <= self.value <= most:
            raise self.wrong(f"a number from 0 to {most}")
        return float(self.value)

    def entries(self) -> dict[str, "Field"]:
        if not isinstance(self.value, dict):
            raise self.wrong("an object")
        return {key: self[key] for key in self.value}

    def if_sound(self, read: Callable[["Field"], _T]) -> _T | None:
        """What `read` makes of it, or None: for a value that a reader can do without."""
        try:
            return read(self)
        except ValueError:
            return None

    def word(self, choices: Iterable[_Word]) -> _Word:
        """One of a few words, whatever its case and the spaces around it."""
        words = list(choices)
        for word in words:
            if isinstance(self.value, str) and self.value.strip().lower() == word:
                return word
        raise self.wrong(" or ".join(map(json.dumps, words)))

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.wrong("true or false")
        return self.value

    def name(self) -> str:
        """Text as it is. Whatever prints it must make it plain."""
        if not isinstance(self.value, str) or len(self.value) > 1000:
            raise self.wrong("a string of at most 1000 characters")
        return self.value

    def text(self) -> str:
        return plain(self.name())
