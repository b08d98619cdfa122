"""Other processes on the node, which claim and spend as a test tells them to."""

import json
import subprocess
import sys

SERVER = """
    import ctypes
    rankmap.bind, rankmap.nbytes_avail_mapper
    def take(nbytes):
        block, driver = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1")
        return not driver.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(nbytes))
    def bind(**options):
        return rankmap.bind(**options).physical_index
    def share():
        return rankmap.nbytes_avail_mapper()["device"] // MIB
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
        command = [*through, sys.executable, cluster.script(SERVER)]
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
