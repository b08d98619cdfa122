"""Solvers for a GPU, in CuPy's or torch's arithmetic, whose need is unlike one power of the size.

They run in the ranks, on the stand-in, whose kernels do nothing. So none reads a value.
"""

import rankmap

SOLVERS = {}


class Cupy:
    def __init__(self):
        import cupy

        def compile_nothing(*arguments, **options):
            module = cupy.cuda.function.Module()
            module.load(b"no code")
            return module

        cupy.cuda.compiler._compile_module_with_cache = compile_nothing
        self.out_of_memory = cupy.cuda.memory.OutOfMemoryError
        self.give_back = cupy.get_default_memory_pool().free_all_blocks
        self.stack, self.empty = cupy.stack, lambda *shape: cupy.empty(shape)


class Torch:
    def __init__(self):
        import torch

        self.out_of_memory, self.give_back = torch.OutOfMemoryError, torch.cuda.empty_cache
        self.stack = torch.stack
        self.empty = lambda *shape: torch.empty(shape, dtype=torch.float64, device="cuda")


def solver(*sizes):
    def add(function):
        function.sizes, SOLVERS[function.__name__] = list(sizes), function
        return function

    return add


@solver(48, 64, 80, 96, 112, 128)
def stencil(xp, n):
    u, v = xp.empty(n + 8, n + 8, n + 8), xp.empty(n + 8, n + 8, n + 8)
    for _ in range(3):
        v[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:]) / 3
        u, v = v, u


@solver(150, 181, 222, 260, 301, 350)
def pitched(xp, n):
    fields = [xp.empty(n, 16, -(-n // 32) * 32) for _ in range(3)]
    return fields[0] * fields[1] + fields[2]


@solver(256, 300, 410, 470, 520, 600)
def padded(xp, n):
    side = 1 << (n - 1).bit_length()
    image, spectrum = xp.empty(n, n), xp.empty(side, side // 2 + 1, 2)
    return spectrum * spectrum, image + 1


@solver(300, 361, 420, 475, 540, 610)
def overtake(xp, n):
    table = xp.empty(n, 2500)
    del table
    points = xp.empty(n)
    return (points[:, None] - points[None, :]) * 2


@solver(41, 50, 62, 70, 81, 90)
def history(xp, n):
    u, kept = xp.empty(n, 300), []
    for _ in range(n // 2):
        slope = u * 2 - 1
        u = u + slope * 0.1
        kept.append(u)
    return xp.stack(kept)


@solver(235, 280, 335, 380, 445, 500)
def multigrid(xp, n):
    def cycle(u):
        if len(u) > 4:
            residual = u * 2
            coarse = cycle(residual[::2, ::2] + 0)
            u = residual + xp.empty(2 * len(coarse), 2 * len(coarse))[: len(u), : len(u)]
        return u

    cycle(xp.empty(n, n))


@solver(30_001, 36_000, 43_000, 50_000, 57_000, 64_000)
def particles(xp, n):
    """Blocks of several sizes are cut from each other's segments, and pin them."""
    scratch = xp.empty(n, 9)
    del scratch
    position, mass = xp.empty(n, 3), xp.empty(n)
    force = position * mass[:, None]
    return xp.empty(n, 9), position + force


@solver(28_200, 33_600, 40_200, 45_601, 53_400, 60_000)
def levels(xp, n):
    table = [xp.empty(n)]
    while 1 << len(table) < n:
        table.append(table[-1] + table[-1])


@solver(300, 371, 450, 520, 610, 700)
def chunked(xp, n):
    """The last chunk has any size."""
    field = xp.empty(n, n)
    for start in range(0, n, 128):
        part = field[start : start + 128] * 2
        del part


@solver(300, 371, 450, 520, 610, 700)
def gives_back(xp, n):
    """Otherwise the small array would pin the first one's segment."""
    xp.empty(4, n, n)
    xp.give_back()
    return xp.empty(n, n), xp.empty(7, n, n // 2)


@solver(100, 121, 140, 165, 190, 210)
def replaced(xp, n, state={}):  # noqa: B006
    """The last call's field is there until the new one is."""
    state["u"] = xp.empty(n, n, 20) + 1


def runs(xp, function, n):
    """Twice, as a program may."""
    try:
        for _ in range(2):
            function(xp, n)
    except xp.out_of_memory:
        return False
    finally:
        function(xp, 8)
        xp.give_back()
    return True


def true_limit(xp, function, low):
    """Found by running out."""
    high = 2 * low
    while runs(xp, function, high):
        low, high = high, 2 * high
    while high - low > max(1, low // 1000):
        middle = (low + high) // 2
        low, high = (middle, high) if runs(xp, function, middle) else (low, middle)
    return low


def held_against_the_limit(xp, function):
    """Whether `largest()` runs, and its part of the true limit."""
    n = rankmap.measure(lambda n: function(xp, n), function.sizes).largest()
    return runs(xp, function, n), n / true_limit(xp, function, n // 2)
