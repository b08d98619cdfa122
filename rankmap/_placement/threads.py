"""Starting new Python threads on the bound GPU.

CUDA, HIP and torch keep the current device for each thread, and start a new one on ordinal 0. Left
there, it would compute on another rank's GPU, in a second context.

`threading` has no hook for a thread's start but those of profilers and debuggers, of which there is
only one each. So `Thread.start` is wrapped instead, from the first binding that needs it.
"""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import MethodType

from rankmap import _frameworks, _vendors
from rankmap._core.children import OwnThread
from rankmap._core.errors import BindError
from rankmap._core.records import Assignment


class NewThreads:
    """`hand_down` is called in the starting thread, and what it returns in the new one.

    That gives the new thread's assignment, if there is one.
    """

    def __init__(self, hand_down: Callable[[], Callable[[], Assignment | None]]) -> None:
        self._hand_down = hand_down
        self._is_installed = False
        self._pid = 0  # of the process that bound: a forked child can't use its parent's runtime

    def follow(self) -> None:
        """From now on, a thread makes the bound GPU current before it runs."""
        self._pid = os.getpid()
        if self._is_installed:
            return
        self._is_installed, start = True, threading.Thread.start

        @wraps(start)
        def start_on_the_gpu(thread: threading.Thread) -> None:
            if self._pid == os.getpid() and thread.ident is None:
                self._precede(thread)
            start(thread)

        threading.Thread.start = start_on_the_gpu  # type: ignore[method-assign, assignment]

    def _precede(self, thread: threading.Thread) -> None:
        run, had_its_own = thread.run, "run" in vars(thread)
        inherit = self._hand_down()

        def run_on_the_gpu(_: threading.Thread) -> None:
            # Put back at once, or the thread and its arguments would be in a cycle.
            vars(thread).pop("run", None)
            if had_its_own:
                vars(thread)["run"] = run
            mine = inherit()
            if not isinstance(thread, OwnThread):
                self._enter(mine)
            run()

        # A method, since other libraries that wrap `start`, such as Sentry's, call its `__func__`.
        vars(thread)["run"] = MethodType(run_on_the_gpu, thread)

    def _enter(self, mine: Assignment | None) -> None:
        if not (mine and mine.gpu and mine.ordinal):
            return
        vendor = _vendors.of(mine.gpu.kind)
        try:
            vendor.make_current(mine.gpu, mine.ordinal, ExitStack())
            if not vendor.has_a_current_gpu:
                for framework in _frameworks.built_for(vendor.kind):
                    framework.use(mine.ordinal)
        except (BindError, RuntimeError) as error:
            # The thread may be the one that saves a checkpoint after the GPU has failed, so it has
            # to run. A warning could be turned into an error.
            logging.getLogger("rankmap").warning("A new thread is not on the rank's GPU. %s", error)
