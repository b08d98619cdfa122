"""A Devito Operator that takes its device and its memory from rankmap.

mpirun -n 2 python examples/devito_operator.py
"""

from devito import Eq, Grid, Operator, TimeFunction, configuration
from devito.types import device_layer
from mpi4py import MPI

import rankmap

configuration["mpi"] = True
comm = MPI.COMM_WORLD

u = TimeFunction(name="u", grid=Grid((256, 256), comm=comm), space_order=2)
op = Operator(
    Eq(u.forward, u + 1e-6 * u.laplace), platform="nvidiaX", language="openacc", compiler="custom"
)

# Devito counts devices within the mask, so it takes the ordinal.
device = rankmap.physical_device(comm, require_gpu=True)
arguments = op.arguments(time_M=10, deviceid=device.ordinal)  # op.apply takes the same

# What is left for snapshots, once the Operator's own arrays are on the GPU.
planned = arguments.nbytes_consumed_operator[device_layer]
avail = rankmap.nbytes_avail_mapper(comm, reserve={"device": planned})

for line in comm.gather(f"rank {comm.rank}: {device}, {avail['device']} bytes left") or ():
    print(line)
