"""Heat flow on a grid sized from the budget, on cupy or numpy.

mpirun -n 2 python examples/stencil.py --fraction 0.01
"""

import argparse
from importlib.util import find_spec

import numpy
from mpi4py import MPI

import rankmap

COLUMNS = 1024
BYTES_PER_ROW = 4 * 8 * COLUMNS  # the grid, and the temporaries of one step


def array_library(comm):
    """Bind this rank, and return cupy if it can compute on its GPU."""
    device = rankmap.bind(comm)
    if device.kind == "cpu" or device.simulated or not find_spec("cupy"):
        return numpy
    import cupy

    return cupy


def rows_that_fit(comm, fraction):
    """The rows that take this fraction of all the ranks' shares."""
    return int(rankmap.nbytes_avail_mapper(comm).sum["device"] * fraction) // BYTES_PER_ROW


def solve(comm, xp, rows, steps):
    """Return this rank's rows, after heat has flowed in from the top edge."""
    to_host = getattr(xp, "asnumpy", numpy.asarray)
    grid = xp.zeros((rows + 2, COLUMNS))
    above = comm.rank - 1 if comm.rank else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL
    for _ in range(steps):
        top, bottom = numpy.ones(COLUMNS), numpy.zeros(COLUMNS)
        comm.Sendrecv(to_host(grid[-2]), below, recvbuf=top, source=above)
        comm.Sendrecv(to_host(grid[1]), above, recvbuf=bottom, source=below)
        grid[0], grid[-1] = xp.asarray(top), xp.asarray(bottom)
        grid[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4
    return to_host(grid[1:-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fraction", type=float, default=0.1, help="of the ranks' shares")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--log", help="a folder for `rankmap report`")
    options = parser.parse_args()

    comm = MPI.COMM_WORLD
    with rankmap.watch(comm, log=options.log):  # if one rank fails, the others don't hang
        xp = array_library(comm)
        total = rows_that_fit(comm, options.fraction)
        rows = rankmap.split(total, BYTES_PER_ROW, comm)  # a smaller GPU gets fewer, if it must
        heat = comm.reduce(solve(comm, xp, len(rows), options.steps).sum())
        counts = comm.gather(len(rows))
    if comm.rank == 0:
        print(f"{comm.size} ranks with {counts} rows on {xp.__name__}: heat {heat:.3f}")
