"""pytest-mpi tests, on whatever this machine has:

mpirun -n 2 python -m pytest --with-mpi tests/under_mpi
"""

import pytest

import rankmap
from rankmap.testing import simulate

pytestmark = [pytest.mark.mpi, pytest.mark.timeout(60, method="thread")]


@pytest.fixture
def comm():
    from mpi4py import MPI

    # Under another MPI's mpirun every rank is alone, and a skip would hide that.
    assert MPI.COMM_WORLD.size == 2
    return MPI.COMM_WORLD


def test_this_machines_answers_are_integers_that_add_up(comm):
    avail = rankmap.nbytes_avail_mapper(comm)
    everyone = comm.allgather(dict(avail))
    for key in avail:
        shares = [each[key] for each in everyone]
        assert (avail.min[key], avail.max[key], avail.sum[key]) == (
            min(shares),
            max(shares),
            sum(shares),
        )
    memory = rankmap.memory(rankmap.physical_device(comm))
    assert 0 <= avail["device"] * avail.sharers["device"] <= memory.total


def test_two_ranks_on_one_8_gib_gpu(comm):
    with simulate("1x8GiB"):
        assert rankmap.physical_device(comm).physical_index == 0
        assert rankmap.nbytes_avail_mapper(comm)["device"] == 3456 << 20


def test_a_bad_argument_on_one_rank_raises_on_both(comm):
    with pytest.raises(ValueError if comm.rank else rankmap.RankFailedError, match="negative"):
        rankmap.nbytes_avail_mapper(comm, reserve={"host": -comm.rank})
