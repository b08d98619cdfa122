"""A solver's tests that pass on a node with one GPU, and on a laptop with none.

cd examples && mpirun -n 2 python -m pytest --with-mpi test_stencil.py
"""

from contextlib import nullcontext

import numpy
import pytest
import stencil
from mpi4py import MPI

import rankmap
from rankmap.testing import simulate

pytestmark = [pytest.mark.mpi, pytest.mark.timeout(60, method="thread")]


@pytest.fixture
def comm():
    assert MPI.COMM_WORLD.size == 2  # under another MPI's mpirun, every rank would be alone
    with nullcontext() if rankmap.visible_devices() else simulate("1x8GiB"):
        yield MPI.COMM_WORLD


def test_the_grids_of_all_ranks_fit_the_gpu_together(comm):
    device = rankmap.physical_device(comm, require_gpu=True)
    rows = rankmap.split(stencil.rows_that_fit(comm, 1), stencil.BYTES_PER_ROW, comm)
    here = sum(count for home, count in comm.allgather((device, len(rows))) if home == device)
    assert 0 < here * stencil.BYTES_PER_ROW <= rankmap.memory(device).free
    comm.Barrier()  # the next test opens contexts, which lower what is free


def test_two_ranks_give_what_one_does(comm):
    parts = comm.allgather(stencil.solve(comm, stencil.array_library(comm), rows=4, steps=12))
    whole = stencil.solve(MPI.COMM_SELF, numpy, rows=8, steps=12)
    assert whole[-1].sum() > 0
    numpy.testing.assert_allclose(numpy.concatenate(parts), whole)
