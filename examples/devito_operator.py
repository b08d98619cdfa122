"""A Devito program that one line puts on each rank's own GPU.

export DEVITO_PLATFORM=nvidiaX DEVITO_LANGUAGE=openacc DEVITO_ARCH=nvc DEVITO_MPI=1
mpirun -n 2 python examples/devito_operator.py
"""

from devito import Eq, Grid, Operator, TimeFunction
from devito.types import device_layer, host_layer

import rankmap.devito

rankmap.devito.install()

grid = Grid((256, 256))
u = TimeFunction(name="u", grid=grid, space_order=2)
u.data[0, 128, 128] = 1
op = Operator(Eq(u.forward, u + 1e-6 * u.laplace))

# What is left for snapshots, once the Operator's own arrays are on the GPU. Every rank must ask.
arguments = op.arguments(time_M=10)
avail = arguments.nbytes_avail_mapper
left = avail.get(device_layer, avail[host_layer])  # on a CPU platform there is no device

op.apply(time_M=10)

rank, size = grid.distributor.myrank, grid.distributor.nprocs
print(f"rank {rank} of {size}: deviceid {arguments.get('deviceid')}, {left} bytes left\n", end="")
