"""A Devito program that one line puts on each rank's own GPU, and that asks what grid would fit.

It needs rankmap's devito and measure extras.

export DEVITO_PLATFORM=nvidiaX DEVITO_LANGUAGE=openacc DEVITO_ARCH=nvc DEVITO_MPI=1
mpirun -n 2 python examples/devito_operator.py
"""

from devito import Eq, Grid, Operator, TimeFunction, clear_cache
from devito.types import device_layer, host_layer
from mpi4py import MPI

import rankmap.devito

rankmap.devito.install()


def hot_spot(n):
    u = TimeFunction(name="u", grid=Grid((n, n)), space_order=2)
    u.data[0, n // 2, n // 2] = 1
    return u


u = hot_spot(256)
op = Operator(Eq(u.forward, u + 1e-6 * u.laplace))

# What is left for snapshots, once the Operator's own arrays are on the GPU. Every rank must ask.
arguments = op.arguments(time_M=10)
avail = arguments.nbytes_avail_mapper
left = avail.get(device_layer, avail[host_layer])  # on a CPU platform there is no device

op.apply(time_M=10)


def step(n):
    op.apply(u=hot_spot(n), time_M=1)
    clear_cache()  # Devito keeps a Function's data until then


comm = MPI.COMM_WORLD
largest = rankmap.measure(step, [1200, 1500, 1801, 2100, 2400, 2700], comm).largest()

print(
    f"rank {comm.rank} of {comm.size}: deviceid {arguments.get('deviceid')}, {left} bytes left; "
    f"a grid of {largest} x {largest} would fit\n",
    end="",
)
