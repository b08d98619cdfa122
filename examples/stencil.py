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


def rows_per_rank(comm, tier, fraction):
    """All ranks get as many rows as the one with the least memory can hold."""
    return int(rankmap.nbytes_avail_mapper(comm).min[tier] * fraction) // BYTES_PER_ROW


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
    parser.add_argument("--fraction", type=float, default=0.1, help="of each rank's share")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    comm = MPI.COMM_WORLD
    xp = array_library(comm)
    rows = rows_per_rank(comm, "host" if xp is numpy else "device", options.fraction)
    heat = comm.reduce(solve(comm, xp, rows, options.steps).sum())
    if comm.rank == 0:
        print(f"{comm.size} ranks with {rows} rows each on {xp.__name__}: heat {heat:.3f}")
