"""That whole shares can be allocated, and that caps and claims hold."""

import os
import subprocess
import sys

import rankmap
from rankmap._core.records import MARGIN
from steps.rank import BOTH, MIB, SLACK, UNLISTED, output_of, rankmap_command, step, title_of

_SETTINGS = "PYTORCH_CUDA_ALLOC_CONF"


@step(frameworks=BOTH)
def context(me):
    """A context's true size against what a lone process's share leaves for it."""
    before = rankmap.memory().free
    estimate = before - me.share()
    rankmap.bind()
    opened = before - rankmap.memory().free
    if me.kernels:
        ones = me.library.ones((64, 64), **({"device": "cuda"} if me.name == "torch" else {}))
        float((ones @ ones).sum())
    assert opened <= estimate, f"a context takes {opened / MIB:.0f} MiB, above the estimate"
    later = f", and {(before - rankmap.memory().free) / MIB:.0f} MiB after a matrix product"
    return f"{opened / MIB:.0f} MiB{later if me.kernels else ''}"


@step(frameworks=BOTH)
def whole_share(me):
    """A lone process takes its share in one block, with no context yet and then with one."""
    shares = []
    for _ in range(2):
        shares.append(me.share())
        me.empty(shares[-1])
    assert shares[1] >= shares[0] - MARGIN, shares
    return f"{shares[0] // MIB} MiB before a context, and {shares[1] // MIB} MiB with it"


def largest_block_of(me):
    """Bisect to 2 MiB for the largest allocation that succeeds, and compare it with `free`."""
    rankmap.bind()
    free, share = rankmap.memory().free, rankmap.nbytes_avail_mapper()["device"]
    fits, fails = (free >> 21) - 512, (free >> 21) + 1  # a gap of 1 GiB fails the step anyway
    while fails - fits > 1:
        pages = (fits + fails) // 2
        if me.cannot_allocate(pages << 21):
            fails = pages
        else:
            fits = pages
        me.framework().empty_cache()
    gap = f"{(free - (fits << 21)) / MIB:.1f} MiB of the {free // MIB} MiB free can't be allocated"
    assert share <= fits << 21, f"{gap}, and the margin is {MARGIN // MIB} MiB"
    return gap


@step(frameworks=BOTH, env={_SETTINGS: "expandable_segments:False"})
def largest_block(me):
    return largest_block_of(me)


@step(frameworks=["torch"], env={_SETTINGS: "expandable_segments:True"}, is_slow=True)
def largest_expandable_block(me):
    """Each try maps thousands of pages, with a call to the driver for each."""
    return largest_block_of(me)


@step(needs=["mpirun", "torch"])
def allocate(me):
    command = [os.environ["GPU_CHECK_MPIRUN"], "-n", 2, sys.executable, "-m", "rankmap.check"]
    return title_of(*command, "--require-gpu", "--allocate")


@step(ranks=2, frameworks=BOTH)
def shares_before_a_context(me):
    held = me.empty(me.share())
    me.barrier()
    return f"each holds {held.nbytes // MIB} MiB, and {rankmap.memory().free // MIB} MiB is left"


@step(ranks=2, frameworks=BOTH)
def asked_again(me):
    """Each rank in turn asks alone, takes its share, drops that and asks again."""
    rankmap.bind(me.comm)
    shares = []
    for turn in 0, 1, 0, 1:
        me.barrier()
        if turn == me.rank:
            avail = rankmap.nbytes_avail_mapper()
            shares.append(avail["device"])
            me.empty(shares[-1])
    me.barrier()
    said = " and then ".join(f"{nbytes // MIB} MiB" for nbytes in shares)
    if not me.is_listed():
        assert "errs low" in avail.explain(), avail.explain()
        return f"{said}; {UNLISTED}"
    assert 0.99 * shares[0] <= shares[1] <= 1.01 * shares[0], said
    return said


@step(ranks=2, frameworks=BOTH)
def limit_memory(me):
    rankmap.bind(me.comm, limit_memory=True)
    share = me.share()
    if me.rank == 0:
        assert me.cannot_allocate(share * 3 // 2), "the cap let a rank pass its share"
    me.barrier()
    held = me.empty(share)
    me.barrier()
    return f"the greedy rank failed, and both then held {held.nbytes // MIB} MiB"


@step(frameworks=BOTH, is_slow=True)
def exported_caps(me):
    """One of two ranks can take all that `exec --limit-memory` gives it, and no more."""
    if me.name == "torch" and me.library.__version__ < "2.10":
        return "this torch reads no cap from the environment"
    program = me.program("""
        share = int(os.environ["RANKMAP_DEVICE_BYTES"])
        held = empty(share)
        try:
            empty(64 << 20)
        except Exception as error:
            print(rankmap.is_oom(error) and share >> 20)
    """)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    said = rankmap_command("exec", "--limit-memory", "--", *program).strip()
    assert said.isdecimal(), f"{me.name} allocated past its share"
    return f"held to {said} MiB"


@step(ranks=2, frameworks=BOTH, needs=["mpirun"])
def split(me):
    rankmap.bind(me.comm)
    count = rankmap.nbytes_avail_mapper(me.comm).sum["device"] // MIB
    held = me.empty(len(rankmap.split(count, MIB, me.comm)) * MIB)
    me.barrier()
    return f"rank 0 holds {held.nbytes // MIB} of {count} MiB"


@step(frameworks=BOTH, is_slow=True)
def claims(me):
    """A neighbour takes its whole budget, and then this process takes its whole claim."""
    ask = sys.executable, "-c", "import rankmap; print(rankmap.nbytes_avail_mapper()['device'])"
    need, before, free = 2048 * MIB, int(output_of(*ask)), rankmap.memory().free
    rankmap.bind(policy="freest", need=need)
    context = free - rankmap.memory().free
    neighbour = me.program("""
        held = empty(rankmap.nbytes_avail_mapper()["device"])
        print(held.nbytes, flush=True)
        os.read(0, 1)
    """)
    with subprocess.Popen(neighbour, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        unspent = before - int(process.stdout.readline())
        held = me.empty(need)
    spent = before - int(output_of(*ask))

    # A claim has a context's estimate in it, which may be above the true context and its margin.
    most = need + max(free - before, context + MARGIN) + SLACK
    said = f"a claim of 2048 MiB takes {unspent // MIB} MiB off another's budget"
    said += f", and {spent // MIB} MiB once it is spent"
    assert need + context <= min(unspent, spent), said
    if me.is_listed():
        assert max(unspent, spent) <= most, said
        return said
    # What the claimant holds can't be set against its claim, so that comes off as well.
    assert unspent <= most + context and spent <= most + context + held.nbytes, said
    return f"{said}; {UNLISTED}"
