"""The topology policy is sound on generated machines, and so is dealing several GPUs."""

from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmap import LauncherError, NoDeviceError
from rankmap._core.records import Core, Gpu, Launch, Port, Site, Topology, VisibleGpus
from rankmap._placement.requests import Request
from tests.driver.records import plan_for


def machine(gpu_nodes, port_nodes=(), sockets=2, nodes=1, cores=4, threads=2, links=None):
    """A device is on a NUMA node and behind one of two bridges there."""
    total = sockets * nodes * cores
    every = tuple(
        Core(n // (nodes * cores), n // cores, tuple(range(n, total * threads, total)))
        for n in range(total)
    )

    def site(number, place):
        numa, bridge = place if isinstance(place, tuple) else (place, 0)
        cpus = frozenset(t for core in every if core.numa == numa for t in core.threads)
        return Site(cpus, (f"root {numa} {bridge}",), f"{number:04}")

    gpus = tuple(Gpu("cuda", n, f"GPU-{n}", "H100", "") for n in range(len(gpu_nodes)))
    speeds = {(a, b): v for pair, v in (links or {}).items() for a, b in (pair, pair[::-1])}
    topology = Topology(
        every,
        frozenset(range(total * threads)),
        {f"GPU-{n}": site(n, place) for n, place in enumerate(gpu_nodes)},
        tuple(Port(f"p{n}", "verbs", "", site(99, place)) for n, place in enumerate(port_nodes)),
        {(f"GPU-{a}", f"GPU-{b}"): speed for (a, b), speed in speeds.items()},
    )
    return Request(VisibleGpus(gpus, "with no mask"), topology=topology)


def in_cpuset(facts, cpus, job=()):
    topology = facts.topology._replace(cpuset=frozenset(cpus), job_cpuset=frozenset(job))
    return facts._replace(topology=topology)


def seeing(facts, *indexes):
    return facts._replace(visible=VisibleGpus(tuple(facts.visible.gpus[n] for n in indexes), ""))


def launch(size, rank=0, exact=True):
    return Launch(rank, size, exact, size, "SLURM_LOCALID")


def together(ranks, policy="topology"):
    return list(plan_for(policy, launch(len(ranks)), dict(enumerate(ranks))).values())


def alone(ranks, policy="topology"):
    return [plan_for(policy, launch(len(ranks), n), {n: own})[n] for n, own in enumerate(ranks)]


def indexes(plan):
    return [[gpu.physical_index for gpu in mine.gpus] for mine in plan]


@st.composite
def jobs(draw, whole=False):
    sockets, nodes = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    places = st.tuples(st.integers(0, sockets * nodes - 1), st.integers(0, 1))
    gpus, ports = draw(st.lists(places, min_size=1, max_size=9)), draw(st.lists(places, max_size=5))
    facts = machine(gpus, ports, sockets, nodes, draw(st.integers(1, 7)), draw(st.integers(1, 4)))
    if not whole:
        facts = seeing(
            facts, *draw(st.lists(st.integers(0, len(gpus) - 1), min_size=1, unique=True))
        )
        if kept := draw(st.sets(st.sampled_from(sorted(facts.topology.cpuset)))):
            facts = in_cpuset(
                facts, draw(st.sampled_from([kept, facts.topology.cpuset - kept])) or kept
            )
    return facts, draw(st.integers(1, 24))


@given(jobs())
def test_loads_are_even_and_the_mask_and_the_cpuset_hold(job):
    facts, size = job
    plan = together([facts] * size)
    loads = Counter(mine.gpu for mine in plan)
    assert set(loads) <= set(facts.visible.gpus)
    assert max(loads.values()) - min(loads[gpu] for gpu in facts.visible.gpus) <= 1
    assert all(facts.visible.gpus[mine.ordinal] == mine.gpu for mine in plan)
    assert all(mine.cores and mine.cores <= facts.topology.cpuset for mine in plan)


@given(jobs())
def test_cores_are_near_and_none_idles_or_is_shared_without_need(job):
    facts, size = job
    topology, plan = facts.topology, together([facts] * size)
    near = [topology.site(mine.gpu).cpus & topology.cpuset for mine in plan]
    assert all(mine.cores <= cpus for mine, cpus in zip(plan, near, strict=True) if cpus)
    assert set().union(*near) <= set().union(*(mine.cores for mine in plan))
    for cpus in set(near) if all(near) else ():
        rivals = [mine for mine, own in zip(plan, near, strict=True) if own == cpus]
        users = [
            sum(bool(mine.cores & {*core}) for mine in rivals) for core in topology.within(cpus)
        ]
        assert max(users) == -(-len(rivals) // len(users))
        assert max(each.whole_cores for each in rivals) - min(e.whole_cores for e in rivals) <= 1


@given(jobs(whole=True))
def test_ranks_are_spread_over_the_sockets_in_the_nodes_order(job):
    facts, size = job
    topology, plan = facts.topology, together([facts] * size)
    homes = {t: core for core in topology.cores for t in core.threads}
    order = [homes[min(mine.cores)] for mine in plan]
    assert order == sorted(order)
    stock = Counter(homes[min(site.cpus)].socket for site in topology.sites.values())
    loads = Counter(core.socket for core in order)
    has_room = size <= min(len(topology.within(site.cpus)) for site in topology.sites.values())
    if size < len(facts.visible.gpus) and has_room:
        assert all(loads[s] >= min(stock[s], max(loads.values()) - 1) for s in stock)
    if size < len(facts.visible.gpus):
        assert len(loads) == min(size, len(stock))


@given(jobs())
def test_ports_are_the_nearest_and_equals_share_the_load(job):
    facts, size = job
    topology, plan = facts.topology, together([facts] * size)
    sockets = {t: core.socket for core in topology.cores for t in core.threads}

    def nearest(site):
        for test in (
            lambda other: other.bridges == site.bridges,
            lambda other: other.cpus == site.cpus,
            lambda other: sockets[min(other.cpus)] == sockets[min(site.cpus)],
        ):
            if found := {port for port in topology.ports if test(port.site)}:
                return found
        return set(topology.ports) or {None}

    loads = Counter(mine.port for mine in plan)
    for mine in plan:
        equals = nearest(topology.site(mine.gpu))
        assert mine.port in equals
        assert loads[mine.port] - min(loads[port] for port in equals) <= 1


@given(jobs(), st.sampled_from([1, 2, "all"]))
def test_each_rank_works_out_the_same_plan_with_no_message(job, gpus):
    facts, size = job
    facts = facts._replace(gpus=gpus if len(facts.visible.gpus) > 1 else 1)
    assert alone([facts] * min(size, 9)) == together([facts] * min(size, 9))


@given(jobs(whole=True), st.data(), st.sampled_from(["cyclic", "block", "nearest", "topology"]))
def test_any_mix_of_counts_keeps_the_loads_even(job, data, policy):
    facts, size = job
    gpus = facts.visible.gpus
    counts = st.one_of(st.integers(0, len(gpus)), st.just("all"))
    wanted = data.draw(st.lists(counts, min_size=size, max_size=size))
    plan = together([facts._replace(gpus=each) for each in wanted], policy)
    for mine, each in zip(plan, wanted, strict=True):
        assert len(set(mine.gpus)) == len(mine.gpus)
        assert mine.gpus if each == "all" else len(mine.gpus) == each
        assert mine.cores or policy != "topology"
    loads = Counter(gpu for mine in plan for gpu in mine.gpus)
    assert max(loads[gpu] for gpu in gpus) - min(loads[gpu] for gpu in gpus) <= 1
    assert "all" not in wanted or len(loads) == len(gpus)


def test_the_odd_ranks_go_where_there_are_cores_for_them():
    facts = in_cpuset(machine([0, 1], threads=1), [0, 4, 5, 6])
    assert indexes(together([facts] * 3)) == [[0], [1], [1]]
    assert indexes(together([in_cpuset(facts, [4, 5])])) == [[1]]


def test_a_gpu_that_is_near_the_whole_node_leaves_the_others_their_cores():
    facts = machine([0, 0, 0], threads=1, cores=2)
    facts.topology.sites["GPU-2"] = Site(facts.topology.cpuset)
    assert sorted(sorted(mine.cores) for mine in together([facts] * 3)) == [[0], [1], [2, 3]]


def test_with_no_gpu_it_divides_the_cores():
    plan = alone([machine([], [0, 1], cores=3)] * 2)
    assert [sorted(mine.cores) for mine in plan] == [[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]]
    assert [mine.port.name for mine in plan] == ["p0", "p1"]


@pytest.mark.parametrize("planned", [together, alone])
def test_tasks_keep_to_cpusets_of_their_own(planned):
    facts, own = machine([1, 1, 0, 0], threads=1), [{0, 1}, {4, 5}, {2, 3}, {6, 7}]
    plan = planned([in_cpuset(facts, cpus, range(8)) for cpus in own])
    assert [mine.cores for mine in plan] == own
    assert sorted(indexes(plan)) == [[0], [1], [2], [3]]
    assert all(mine.cores <= facts.topology.site(mine.gpu).cpus for mine in plan)
    assert all("its own cpuset" in mine.reason for mine in plan)


@pytest.mark.parametrize("planned", [together, alone])
@pytest.mark.parametrize("masks", [[[0], [1], [2], [3]], [[0, 1], [2, 3]]])
def test_tasks_keep_to_gpus_of_their_own(planned, masks):
    facts = machine([1, 1, 0, 0], threads=1)._replace(has_own_gpus=True, gpus="all")
    plan = planned([seeing(facts, *mask) for mask in masks])
    assert indexes(plan) == masks
    assert sorted(core for mine in plan for core in mine.cores) == list(range(8))
    assert all(mine.cores <= facts.topology.site(mine.gpu).cpus for mine in plan)
    assert all("its own GPUs" in mine.reason for mine in plan)


def test_masks_that_nothing_shows_to_differ_still_share_no_core():
    cores = [c for mine in alone([seeing(machine([0, 0]), n) for n in (0, 1)]) for c in mine.cores]
    assert len(cores) == len(set(cores))


@pytest.mark.parametrize("policy", ["cyclic", "block", "topology"])
def test_several_gpus_are_the_best_linked(policy):
    crossed = machine([0, 0, 0, 0], links={(0, 2): 100, (1, 3): 100, (0, 1): 25, (2, 3): 25})
    assert indexes(alone([crossed._replace(gpus=2)] * 2, policy)) == [[0, 2], [1, 3]]
    unlinked = machine([0, 1, 0, 1])._replace(gpus="all")
    assert indexes(alone([unlinked] * 2, policy)) == [[0, 2], [1, 3]]
    # The first GPU's best partner would leave the other two with no link at all.
    chain = machine([0] * 4, links={(0, 1): 60, (0, 2): 50, (1, 3): 50})._replace(gpus=2)
    assert indexes(alone([chain] * 2, policy)) == [[0, 2], [1, 3]]


def test_quads_of_a_cube_mesh_are_fully_linked():
    links = {pair: 25 for quad in (range(4), range(4, 8)) for pair in combinations(quad, 2)}
    links |= dict.fromkeys([(0, 3), (1, 2), (2, 3), (0, 4), (1, 5), (4, 7), (5, 6), (6, 7)], 50)
    facts = machine([0] * 4 + [1] * 4, links=links | {(2, 6): 25, (3, 7): 25})._replace(gpus=4)
    assert indexes(alone([facts] * 2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_rank_with_no_gpu_is_skipped_and_takes_one_core():
    plan = together([machine([0, 1], threads=1)._replace(gpus=1 - n % 2) for n in range(4)])
    assert indexes(plan) == [[0], [], [1], []]
    assert [len(mine.cores) for mine in plan[1::2]] == [1, 1]
    assert sorted(core for mine in plan for core in mine.cores) == list(range(8))


@pytest.mark.parametrize("gpu_nodes", [[], [0, 1]])
def test_more_gpus_than_there_are(gpu_nodes):
    with pytest.raises(NoDeviceError, match="rank 1 asks for 3 GPUs"):
        together([machine(gpu_nodes), machine(gpu_nodes)._replace(gpus=3)], "cyclic")


@pytest.mark.parametrize(("policy", "gpus"), [("topology", 1), ("cyclic", "all"), ("block", 2)])
def test_some_plans_need_the_number_of_ranks(policy, gpus):
    with pytest.raises(LauncherError, match="number of ranks"):
        plan_for(policy, launch(8, 1, exact=False), {1: machine([0] * 4)._replace(gpus=gpus)})


def test_cyclic_pairs_need_only_the_local_rank():
    mine = plan_for("cyclic", launch(8, 3, exact=False), {3: machine([0] * 4)._replace(gpus=2)})[3]
    assert (indexes([mine]), mine.sharers) == ([[2, 3]], {})
