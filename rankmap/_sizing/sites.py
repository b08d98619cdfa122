"""Matching each site's blocks from one trial to the next, and finding how they grow.

One line may allocate arrays of several shapes, and in a loop any number of each. So a site's blocks
are sorted into groups. A group has one law for the size of its blocks, and one for how many bytes
of them are live at once.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rankmap._frameworks import Site, Trace
from rankmap._sizing.fitting import Fitter, Verdict
from rankmap._sizing.laws import Law, constant

# In place of a stream, on the host:
SMALL_OBJECTS = -1  # the block stands for all of a line's small objects
MAPPED = -2  # it isn't malloc's
_MOST_SHAPES = 256
_MOST_RANKS = 8
_LARGEST_ONE_OFF = 3 << 19
_ELIDES_FROM = 256 << 10  # numpy computes in place of a temporary from this size on


class Group(NamedTuple):
    site: Site
    places: list[int]  # of its blocks in the largest trial
    largest: int  # the largest of those
    most_live: list[int]  # its bytes in each trial
    size: Law  # of its largest block
    number: Law | None  # how many are live at once, if they are all alike
    total: Callable[[int], int]  # its most live bytes at a size
    is_sound: bool
    is_filled_out: bool = False  # every block counts as the largest


class _Run(NamedTuple):
    """One site in one trial."""

    nbytes: dict[int, int]  # by place, in order
    events: list[int]


Labels = list[dict[int, int]]  # for each trial, each place's group


def without_one_offs(traces: Sequence[Trace], has_company: bool) -> list[Trace]:
    """Leave out the buffers that a library takes once and keeps. The share is less by them already.

    MPI takes one when a message first comes early, which may be in any trial. Without other ranks,
    only the first trial's are left out: it has the warm-up's size, so no size explains them.
    """
    kept: defaultdict[Site, dict[int, set[int]]] = defaultdict(dict)  # the places, by trial
    for trial, trace in enumerate(traces):
        for place in trace.kept():
            if trace.blocks[place].stream != SMALL_OBJECTS:
                kept[trace.blocks[place].site].setdefault(trial, set()).add(place)
    one_offs: list[set[int]] = [set() for _ in traces]
    for by_trial in kept.values():
        if by_trial.keys() != {0} and not (has_company and len(by_trial) <= 2):
            continue
        for trial, places in by_trial.items():
            if sum(traces[trial].blocks[place].nbytes for place in places) <= _LARGEST_ONE_OFF:
                one_offs[trial] |= places
    return [trace.without(places) for trace, places in zip(traces, one_offs, strict=True)]


def groups_of(traces: Sequence[Trace], fitter: Fitter) -> Iterator[Group]:
    by_trial = list(map(_runs, traces))
    for key in dict.fromkeys(key for runs in reversed(by_trial) for key in runs):
        site, is_small_objects = key
        runs = [each.get(key) or _Run({}, []) for each in by_trial]
        yield from _best_groups(site, runs, is_small_objects, fitter)


def _best_groups(
    site: Site, runs: Sequence[_Run], is_small_objects: bool, fitter: Fitter
) -> list[Group]:
    for labels in _ways_to_sort(runs, is_small_objects):
        groups = list(_fit(site, runs, labels, fitter))
        if all(group.is_sound for group in groups):
            return groups
    # The last chunk of a loop has any size up to that of the others, so it is taken for a full one.
    full = [
        _Run(dict.fromkeys(run.nbytes, max(run.nbytes.values(), default=0)), run.events)
        for run in runs
    ]
    (group,) = _fit(site, full, [dict.fromkeys(run.nbytes, 0) for run in runs], fitter)
    if group.is_sound and all(len(set(run.nbytes.values())) <= 2 for run in runs):
        return [group._replace(is_filled_out=True)]
    return groups


def _runs(trace: Trace) -> dict[tuple[Site, bool], _Run]:
    runs: defaultdict[tuple[Site, bool], _Run] = defaultdict(lambda: _Run({}, []))
    run_of = [runs[block.site, block.stream == SMALL_OBJECTS] for block in trace.blocks]
    for event in trace.events:
        if event >= 0:
            run_of[event].nbytes[event] = trace.blocks[event].nbytes
            run_of[event].events.append(event)
        else:
            run_of[~event].events.append(event)
    return runs


def _ways_to_sort(runs: Sequence[_Run], is_small_objects: bool) -> Iterator[Labels]:
    """The most telling comes first."""
    if not is_small_objects:
        if labels := _in_order(runs):
            yield labels
        yield [_by_rank(run, set()) for run in runs]
        sizes = [set(run.nbytes.values()) for run in runs]
        if steady := set.intersection(*sizes):
            yield [_by_rank(run, steady) for run in runs]
        # The first trial lacks what the warm-up has cached. Fewer of one size is a shorter loop.
        if len(sizes[0]) < len(sizes[1]) and (labels := _in_order(runs[1:])):
            yield [{}, *labels]
    # Taking unlike blocks as one would hide a small one that grows faster. That is accepted only
    # where there are so many sizes that they must come from one array that changes.
    if is_small_objects or len(set(runs[-1].nbytes.values())) > _MOST_RANKS:
        yield [dict.fromkeys(run.nbytes, 0) for run in runs]


def _in_order(runs: Sequence[_Run]) -> Labels:
    """If each trial made as many blocks, they match in order."""
    if len({len(run.nbytes) for run in runs}) > 1:
        return []
    shapes = list(zip(*(run.nbytes.values() for run in runs), strict=True))
    numbers = {shape: number for number, shape in enumerate(dict.fromkeys(shapes))}
    if not 0 < len(numbers) <= _MOST_SHAPES:
        return []
    labels = [numbers[shape] for shape in shapes]
    return [dict(zip(run.nbytes, labels, strict=True)) for run in runs]


def _by_rank(run: _Run, steady: set[int]) -> dict[int, int]:
    """The largest size matches the largest, and so on. Those past the first few are one group.

    The `steady` sizes, such as those of weights beside activations, match themselves.
    """
    sizes = sorted(set(run.nbytes.values()) - steady, reverse=True)[:_MOST_RANKS]
    labels = {nbytes: -rank for rank, nbytes in enumerate(sizes)} | {each: each for each in steady}
    return {place: labels.get(nbytes, -_MOST_RANKS) for place, nbytes in run.nbytes.items()}


def _fit(site: Site, runs: Sequence[_Run], labels: Labels, fitter: Fitter) -> Iterator[Group]:
    figures = [_figures(run, label_of) for run, label_of in zip(runs, labels, strict=True)]
    places = defaultdict(list)
    for place, label in labels[-1].items():
        places[label].append(place)
    for label in dict.fromkeys(label for largest, _ in figures for label in largest):
        sizes = [largest[label] for largest, _ in figures]
        most_live = [live[label] for _, live in figures]
        yield _group(site, places[label], sizes, most_live, fitter)


def _figures(run: _Run, label_of: dict[int, int]) -> tuple[Counter[int], Counter[int]]:
    """Each group's largest block, and its most live bytes."""
    largest, live, most = (dict.fromkeys(label_of.values(), 0) for _ in range(3))
    sizes = run.nbytes
    for event in run.events if label_of else ():
        if event < 0:
            live[label_of[~event]] -= sizes[~event]
            continue
        label, nbytes = label_of[event], sizes[event]
        live[label] += nbytes
        if live[label] > most[label]:
            most[label] = live[label]
        if nbytes > largest[label]:
            largest[label] = nbytes
    return Counter(largest), Counter(most)


def _group(
    site: Site, places: list[int], largest: list[int], most_live: list[int], fitter: Fitter
) -> Group:
    if not places:
        # Nothing says at which sizes it comes back.
        is_sound = not fitter.part_of_the_peak(most_live)
        return Group(site, [], 0, most_live, constant(0), None, constant(0).at, is_sound)
    size = fitter.fit(largest, most_live)
    trials = list(zip(most_live, largest, strict=True))
    if any(live % max(1, each) for live, each in trials):
        total = fitter.fit(most_live, most_live)
        is_sound = size.is_sound and total.is_sound
        return Group(site, places, largest[-1], most_live, size.law, None, total.law.at, is_sound)

    count = _count([live // max(1, each) for live, each in trials], largest, most_live, fitter)

    def product(n: int) -> int:
        return count.law.at(n) * size.law.at(n)

    is_sound = size.is_sound and count.is_sound
    return Group(site, places, largest[-1], most_live, size.law, count.law, product, is_sound)


def _count(counts: list[int], largest: list[int], most_live: list[int], fitter: Fitter) -> Verdict:
    made = [(count, nbytes) for count, nbytes in zip(counts, largest, strict=True) if count]
    if counts[-1] > made[0][0]:
        return fitter.fit(counts, most_live)
    if largest[-1] >= _ELIDES_FROM:
        made = [(count, nbytes) for count, nbytes in made if nbytes >= _ELIDES_FROM]
    return Verdict(constant(max(count for count, _ in made)), True)
