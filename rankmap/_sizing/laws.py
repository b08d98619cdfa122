"""Finding the law that gives some trials' figures to the byte.

A law is taken only if the trials could have refuted it: a polynomial needs a trial to spare, and
the dimensions of a product must divide every figure.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from rankmap._sizing import dimensions
from rankmap._sizing.dimensions import Factor

_HIGHEST_DEGREE = 6
_HEADERS = 0, 64, 33, 32, 16, 8, 1  # bytes that a library adds, as for alignment
_LEAST_WITH_A_HEADER = 16 << 10
_LARGEST_ROOT = 256  # the widest halo that is shown as a factor
_SUPERSCRIPTS = str.maketrans("0123456789.", "⁰¹²³⁴⁵⁶⁷⁸⁹˙")
Polynomial = list[Fraction]  # its coefficients, from the constant up


class Law(NamedTuple):
    """How bytes, or a count, depend on the size."""

    text: str
    at: Callable[[int], int]
    doubt: float = 0  # how far the trials lay from it, as a part of their figures


def constant(value: int, doubt: float = 0) -> Law:
    return Law(str(value), lambda n: value, doubt)


def power(text: str, exponent: float) -> str:
    """Such as `n³`."""
    return text if exponent == 1 else text + f"{exponent:g}".translate(_SUPERSCRIPTS)


def never_falls(values: Sequence[int]) -> bool:
    return all(early <= late for early, late in pairwise(values))


class ExactLaws:
    """It remembers its answers, since a program has few distinct shapes."""

    def __init__(self) -> None:
        self._factors = cache(dimensions.factors)
        self.find = cache(self._find)

    def _find(self, sizes: tuple[int, ...], values: tuple[int, ...]) -> Law | None:
        if len(set(values)) == 1:
            return constant(values[0])
        if values[0] <= 0 or not never_falls(values):
            return None
        if polynomial := _polynomial(sizes, values, len(sizes) - 2):
            return _product([], polynomial)
        for header in _HEADERS if values[0] > _LEAST_WITH_A_HEADER else [0]:
            arrays = tuple(value - header for value in values)
            divisors = [each for each in self._factors(sizes) if _divides(each, arrays)]
            if found := _factorise(sizes, arrays, divisors, _HIGHEST_DEGREE, set()):
                return _product(*found, header)
        return None


def _divides(factor: Factor, values: Sequence[int]) -> bool:
    return not any(map(int.__mod__, values, factor.values))


def _factorise(
    sizes: Sequence[int],
    values: tuple[int, ...],
    divisors: list[Factor],
    most: int,
    dead_ends: set[tuple[int, ...]],
) -> tuple[list[Factor], Polynomial] | None:
    """At most `most` factors, and the polynomial that is left."""
    for factor in divisors:
        rest = tuple(map(int.__floordiv__, values, factor.values))
        if rest in dead_ends or not never_falls(rest):
            continue
        # The factor was picked from many, so the rest must have two trials to spare.
        if polynomial := _polynomial(sizes, rest, len(sizes) - 3):
            return [factor], polynomial
        further = [each for each in divisors if _divides(each, rest) and factor.goes_with(each)]
        if most > 1 and (found := _factorise(sizes, rest, further, most - 1, dead_ends)):
            return [factor, *found[0]], found[1]
        dead_ends.add(rest)
    return None


def _polynomial(sizes: Sequence[int], values: Sequence[int], degree: int) -> Polynomial | None:
    """The one of at most that degree through all the points, unless it falls in the end."""
    differences, newton = [Fraction(value) for value in values], list[Fraction]()
    while any(differences):
        if len(newton) > min(degree, _HIGHEST_DEGREE):
            return None
        newton.append(differences[0])
        spans = map(int.__sub__, sizes[len(newton) :], sizes)
        rises = (late - early for early, late in pairwise(differences))
        differences = [rise / span for rise, span in zip(rises, spans, strict=True)]
    if min(newton) < 0:
        return None
    polynomial: Polynomial = []
    for size, term in reversed(list(zip(sizes, newton, strict=False))):
        shifted = zip([term, *polynomial], [*polynomial, Fraction(0)], strict=True)
        polynomial = [lower - size * same for lower, same in shifted]
    return polynomial


def _value(polynomial: Polynomial, n: int) -> Fraction:
    total = Fraction(0)
    for coefficient in reversed(polynomial):
        total = total * n + coefficient
    return total


def _product(factors: list[Factor], polynomial: Polynomial, header: int = 0) -> Law:
    def at(n: int) -> int:
        lengths = (each.at(n) for each in factors)
        return math.ceil(math.prod(lengths, start=_value(polynomial, n))) + header

    return Law(_text(factors, polynomial), at)


def _text(factors: list[Factor], polynomial: Polynomial) -> str:
    """Such as `8·(n+8)³`."""
    shown: Counter[str] = Counter()
    for root in sorted(range(-_LARGEST_ROOT, _LARGEST_ROOT + 1), key=abs):
        while _is_a_root(polynomial, root):
            shown[dimensions.plus("n", -root)] += 1
            polynomial = [_value(polynomial[k:], root) for k in range(1, len(polynomial))]
    for factor in factors:
        dimension, unit = factor.members[0]
        shown[dimension.text] += 1
        polynomial = [each / unit for each in polynomial]
    parts = [power(text, exponent) for text, exponent in shown.items()]
    if len(polynomial) > 1:
        terms = [_term(each, k) for k, each in enumerate(polynomial) if each]
        total = " + ".join(reversed(terms)).replace("+ -", "- ")
        parts.append(f"({total})" if parts else total)
    elif polynomial != [1] or not parts:
        parts.insert(0, _number(polynomial[0]))
    return "·".join(parts)


def _is_a_root(polynomial: Polynomial, root: int) -> bool:
    if len(polynomial) < 2 or (root and polynomial[0].numerator % root):
        return False
    return not _value(polynomial, root)


def _term(coefficient: Fraction, exponent: int) -> str:
    if not exponent:
        return _number(coefficient)
    if coefficient == 1:
        return power("n", exponent)
    return f"{_number(coefficient)}·{power('n', exponent)}"


def _number(value: Fraction) -> str:
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.4g}"
