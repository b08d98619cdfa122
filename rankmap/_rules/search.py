"""Which batch size to try next."""

from typing import NamedTuple


class Bracket(NamedTuple):
    """The largest size known to fit and the smallest known to fail. 0 means that none is known."""

    fits: int = 0
    fails: int = 0

    def after(self, size: int, fitted: bool) -> "Bracket":
        """A result that contradicts an older one replaces it: the free memory has changed."""
        if fitted:
            return Bracket(max(self.fits, size), self.fails if size < self.fails else 0)
        return Bracket(self.fits if self.fits < size else 0, min(self.fails or size, size))

    def next_size(self, start: int, ceiling: int) -> int | None:
        """Double until a size fails, or halve until one fits, then bisect. None once settled."""
        fits, fails = self
        if not fits:
            return fails // 2 or None if fails else min(start, ceiling)
        if not fails:
            return min(2 * fits, ceiling) if fits < ceiling else None
        # Each further step would gain under 5%, and half of them fail.
        return (fits + fails) // 2 if fails - fits > max(1, fits // 20) else None
