"""Why a rank ran out of device memory, and what would cure it."""

from typing import NamedTuple

from rankmap._core.text import count, size


class Failure(NamedTuple):
    """A GPU at the moment of a failed allocation. What is held includes the contexts."""

    asked: int  # 0 if the error doesn't say
    held: int
    share: int
    sharers: int
    usable: int  # all that is free or in use
    free: int
    cached: int  # held by the rank's allocator, and unused
    under_cap: int | None  # what a cap on that allocator still allows

    @property
    def foreign(self) -> int:
        return max(0, self.usable - self.share * self.sharers)


def cure(case: Failure, margin: int) -> str:
    """`margin` is the most of the free bytes that a driver may withhold."""
    room = max(0, case.free - margin)
    is_capped = case.under_cap is not None and case.under_cap < min(room, case.asked)
    room = min(room, room if case.under_cap is None else case.under_cap)
    # Without a size, all that is known is that the free bytes weren't enough.
    need = case.held + (case.asked or case.free + 1)
    if room < case.asked <= room + case.cached and case.cached >= case.held // 20:
        return (
            f"fragmentation. The allocator holds {size(case.cached)} unused, in pieces that are "
            "too small. Allocate the large arrays first or reuse them; for torch, set "
            "PYTORCH_ALLOC_CONF=expandable_segments:True."
        )
    if is_capped and need + margin <= case.share:
        return "a higher cap. The allocator's own limit refused this, and the share has room."
    if 0 < case.asked <= room:
        return (
            "unclear, since the GPU has room for this now. Memory was freed as the error rose, or "
            "another process let go of it. A log would show which."
        )
    if need + margin > case.usable and case.held + case.asked + margin > case.usable:
        return f"a smaller problem, or more GPUs. This one holds only {size(case.usable)} in all."
    alone, is_crowded = case.usable - case.foreign, case.foreign > case.usable // 50
    foreign = f"a foreign process. Others than this job hold {size(case.foreign)} of this GPU"
    fits_without = need + margin <= case.usable // case.sharers
    if is_crowded and (fits_without or need + margin > alone or case.sharers == 1):
        also = "" if fits_without or case.sharers == 1 else ", and run fewer ranks on it"
        return f"{foreign}: end them or use another{also}."
    if case.sharers == 1:
        return "a smaller problem, or more GPUs. This rank has the GPU to itself."
    if need + margin <= case.share:
        return (
            "fewer sharers, or bind(limit_memory=True). This rank kept within its share, but "
            "another on its GPU did not."
        )
    most = min(case.sharers - 1, max(1, alone // (need + margin)))
    return (
        f"fewer sharers. {count(case.sharers, 'rank')} share this GPU, which has room for "
        f"{most} of this size."
    )
