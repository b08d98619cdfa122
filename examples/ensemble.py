"""An ensemble whose workers spread themselves over the node's GPUs.

mpirun -n 5 python -m mpi4py.futures examples/ensemble.py
"""

import argparse
from collections import Counter

import numpy
from mpi4py.futures import MPIPoolExecutor

import rankmap


def member(seed, need):
    """The mean squared distance of some random walks, and where it was worked out."""
    # The first call chooses and claims, or waits for room. Later ones stay on that GPU.
    device = rankmap.bind(policy="freest", need=need, wait=600)
    walks = numpy.random.default_rng(seed).choice([-1, 1], (2000, 100))  # your solver goes here
    return float((walks.sum(axis=1) ** 2).mean()), str(device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=32)
    parser.add_argument("--need", default="1GiB", help="for each worker")
    options = parser.parse_args()

    with MPIPoolExecutor() as pool:
        jobs = [pool.submit(member, seed, options.need) for seed in range(options.members)]
        distances, devices = zip(*(job.result() for job in jobs), strict=True)
    print(f"{len(distances)} members: mean squared distance {numpy.mean(distances):.0f}")
    for device, members in sorted(Counter(devices).items()):
        print(f"{members:4} on {device}")
