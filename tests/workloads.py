"""Steps on the host, each with its trials and a target 35 to 60 times as large in bytes.

Run as a program with a step's name, it prints what `measure` predicts for the target, or with
`real` what the target takes: the rise of VmHWM, after one call at the smallest size.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy

import rankmap

WORKLOADS = {}


def workload(largest, target):
    def add(step):
        step.sizes = [round(largest * part) for part in (0.47, 0.56, 0.67, 0.76, 0.89, 1)]
        step.target, WORKLOADS[step.__name__] = target, step
        return step

    return add


def noise(*shape):
    return numpy.random.default_rng(1).random(shape)


def poisson(n):
    from scipy import sparse

    line = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(n, n))
    return sparse.kronsum(line, line, format="csr")


@workload(66, 250)
def halo(n):
    old, new = numpy.ones((n + 8,) * 3), numpy.ones((n + 8,) * 3)
    for _ in range(2):
        new[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4
        old, new = new, old


@workload(900, 6500)
def history(n):
    """The number of steps grows with n, and each is kept."""
    states = [noise(n)]
    for _ in range(n // 2):
        slope = numpy.roll(states[-1], 1) - states[-1]
        states.append(states[-1] + 0.1 * slope)
    return numpy.stack(states).mean()


@workload(80_000, 3_500_000)
def particles(n):
    place, speed = noise(n, 3), noise(n, 3)
    order = numpy.argsort((place[:, 0] * 64).astype(numpy.int32))
    place, speed = place[order], speed[order]
    return (place + 0.1 * speed) % 1


@workload(500, 3500)
def multigrid(n):
    def cycle(u):
        if len(u) > 4:
            residual = 1 - u
            error = cycle(residual[::2, ::2].copy())
            u += error.repeat(2, 0).repeat(2, 1)[: len(u), : len(u)]
        return u

    cycle(numpy.ones((n, n)))


@workload(500, 2100)
def padded(n):
    side = 2 ** (n - 1).bit_length()
    return abs(numpy.fft.rfft(numpy.pad(numpy.ones((n, n)), (0, side - n)))).max()


@workload(500, 7500)
def overtake(n):
    numpy.ones((n, 2000)).sum()
    points = noise(n)
    return numpy.subtract.outer(points, points).max()


class Particle:
    def __init__(self, number):
        self.mass, self.place = number / 2, (number, number / 3)


@workload(30_000, 1_200_000)
def objects(n):
    return len(list(map(Particle, range(n))))


@workload(24_000, 170_000)
def pairs(n):
    """How many there are depends on the data, and they go in a C++ vector that doubles."""
    from scipy.spatial import KDTree

    return len(KDTree(noise(n, 2)).query_pairs(0.016, output_type="ndarray"))


@workload(400, 2900)
def convolution(n):
    from scipy.signal import fftconvolve

    return fftconvolve(noise(n, n), noise(21, 21)).max()


@workload(180, 1250)
def conjugate_gradients(n):
    from scipy.sparse.linalg import cg

    cg(poisson(n), noise(n * n), maxiter=3)


@workload(280, 1800)
def eigenvectors(n):
    from scipy.linalg import eigh

    matrix = noise(n, n)
    eigh(matrix + matrix.T, driver="evd")


@workload(75, 450)
def sparse_lu(n):
    """Most of what SuperLU allocates is never touched."""
    from scipy.sparse.linalg import splu

    splu(poisson(n).tocsc()).solve(noise(n * n))


@workload(72, 300)
def devito(n, operators=[]):  # noqa: B006
    """Its arrays come through ctypes."""
    import devito

    u = devito.TimeFunction(name="u", grid=devito.Grid((n, n, n)), time_order=2, space_order=4)
    u.data[:] = 1
    if not operators:
        operators.append(devito.Operator(devito.Eq(u.forward, u - u.backward), opt="noop"))
    operators[0].apply(u=u, time_M=2)
    del u
    devito.clear_cache()


@workload(4000, 200_000)
def network(n):
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.Tanh())
    model(torch.randn(n, 32)).square().mean().backward()
    torch.optim.Adam(model.parameters()).step()


@workload(500, 7000)
def one_line(n):
    return numpy.ones((n, 2000)).max() + numpy.ones((n, n)).max()


@workload(60_000, 2_500_000)
def n_log_n(n):
    levels = [noise(n)]
    while 2 ** len(levels) < n:
        levels.append(numpy.maximum(levels[-1], levels[-1][::-1]))


@workload(500, 3600)
def selection(n):
    """The count depends on the data."""
    values = noise(n, n)
    chosen = values[values < 0.6]
    return numpy.sort(chosen)


@workload(500, 4000)
def branch(n):
    """No trial takes it."""
    values = numpy.ones((n, n))
    if n > 2000:
        values = values.astype(complex)
    return (values + 1).max()


def resident(figure):
    return int(re.search(rf"{figure}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def rise(step, n):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmHWM")
    step(n)
    return resident("VmHWM") - before


def predict(step):
    """The bytes at the target or the refusal, the seconds of that and of untraced trials, and what
    a power of n through the first and the last trial's peak gives.
    """
    start = time.perf_counter()
    for n in step.sizes:
        step(n)
    middle = time.perf_counter()
    try:
        need = rankmap.measure(step, step.sizes)
    except rankmap.CannotPredictError as error:
        return str(error), time.perf_counter() - middle, middle - start, None
    seconds = time.perf_counter() - middle
    (small, *_, large), (low, *_, high) = step.sizes, need._demand.host.trials
    power = high * (step.target / large) ** (numpy.log(high / low) / numpy.log(large / small))
    return need(step.target)["host"], seconds, middle - start, power


if __name__ == "__main__":
    step, mode = WORKLOADS[sys.argv[1]], sys.argv[2]
    step(step.sizes[0])
    found = rise(step, step.target) if mode == "real" else predict(step)
    print(json.dumps(found))
