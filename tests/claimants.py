"""Other processes on the node, which claim and spend as a test tells them to."""

import json
import subprocess
import sys

# `take` allocates as a C solver would, and `drop` frees the last block that it took.
SPENDING = """
import ctypes
blocks = []
def take(nbytes):
    block, driver = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
    if driver.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(nbytes)):
        return False
    blocks.append(block)
    return True
def drop():
    return not ctypes.CDLL("libcuda.so.1").cudaFree(blocks.pop())
def bind(**options):
    return rankmap.bind(**options).physical_index
def share(comm=None):
    return rankmap.nbytes_avail_mapper(comm)["device"] // MIB
"""
SERVER = """
    rankmap.bind, rankmap.nbytes_avail_mapper
    for line in sys.stdin:
        try:
            answer = eval(line)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        print(json.dumps(answer), flush=True)
"""


class Claimant:
    """A lone process that evaluates what it is sent."""

    def __init__(self, cluster, through=(), **options):
        command = [*through, sys.executable, cluster.script(SERVER, SPENDING)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=cluster.env, **pipes, **options)

    def send(self, code):
        print(code, file=self.process.stdin, flush=True)

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def __call__(self, code):
        self.send(code)
        return self.answer()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self.process:
            self.kill()
