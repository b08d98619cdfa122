"""Make ranks fail, or send them a signal, all through a collective call. This runs in the ranks."""

import inspect
import os
import random
import signal
import sys

import rankmap

PACKAGE = os.path.dirname(rankmap.__file__)
# These stand for the transport, and no job outlives a fault there. Signals don't spare them.
VOTES = {
    f"{PACKAGE}/_job/{name}.py"
    for name in ("teams", "team", "vote", "mpi", "store", "store_server", "store_steps", "signals")
}


class InjectedError(Exception):
    pass


class Job:
    """The test's own messages, over an mpi4py communicator or torch's world."""

    def __init__(self, comm):
        self.comm, self.is_mpi = comm, hasattr(comm, "Get_rank")
        self.rank, self.size = (comm.rank, comm.size) if self.is_mpi else (comm.rank(), comm.size())

    def from_all(self, item):
        if self.is_mpi:
            return self.comm.allgather(item)
        items = [None] * self.size
        sys.modules["torch.distributed"].all_gather_object(items, item)
        return items


class Tripwire:
    """Raises at the nth distinct place from which rankmap calls one of its own functions."""

    def __init__(self, step):
        self.step, self.places, self.inside, self.fired = step, set(), False, False
        self.votes = 0  # how deep the vote's own calls are

    def __call__(self, frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE):
            return
        if code.co_filename in VOTES:
            if code.co_name != "call" and not code.co_flags & inspect.CO_GENERATOR:
                self.votes += {"call": 1, "return": -1}.get(event, 0)
            self.inside |= code.co_name == "__enter__"
        elif event == "call" and self.inside and not self.votes:
            if not code.co_flags & inspect.CO_GENERATOR:
                self.places.add((code, frame.f_back.f_code, frame.f_back.f_lineno))
            if len(self.places) > self.step:
                self.fired = True
                raise InjectedError(code.co_name)


def at_every_step(comm, call, seed):
    """Return the number of steps at which a fault was tried."""
    job, victims = Job(comm), random.Random(seed)
    for step in range(10_000):
        victim, wire, error = victims.randrange(job.size), Tripwire(step), None
        try:
            sys.setprofile(wire if job.rank == victim else None)
            call()
        except Exception as caught:
            error = caught
        finally:
            sys.setprofile(None)
        if not job.from_all(wire.fired)[victim]:
            assert error is None, repr(error)
            return step
        assert error is not None, f"step {step} raised nothing on rank {job.rank}"
        if job.rank != victim:
            assert isinstance(error, rankmap.RankFailedError), repr(error)
            assert str(error).startswith(f"rank {victim} on {os.uname().nodename} failed in")
    raise AssertionError("the call never ended")


class Alarm:
    """Sends this process a signal at the nth line of rankmap's that runs inside a public call."""

    def __init__(self, line, number):
        self.line, self.number, self.lines = line, number, 0

    def __call__(self, frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE):
            return None
        # Python runs no handler in the lines before the entry's first `try`.
        if event == "line" and (self.lines or code.co_name == "wrap_handlers"):
            self.lines += 1
            if self.lines == self.line:
                signal.raise_signal(self.number)
        return self


def at_random_moments(comm, call, seed, rounds):
    """Signal one rank or all. Return in how many rounds a rank was told of another's signal."""
    job, dice, told = Job(comm), random.Random(seed), 0
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit(7)}
    for number, handler in handlers.items():
        signal.signal(number, handler)

    def attempt(alarm):
        try:
            sys.settrace(alarm)
            call()
        except (KeyboardInterrupt, SystemExit, rankmap.RankFailedError) as error:
            return type(error).__name__
        finally:
            sys.settrace(None)
        return ""

    counters = [Alarm(0, 0) for _ in range(4)]  # a first call has more lines, as has one that waits
    for counter in counters:
        attempt(counter)
    lines = min(job.from_all(min(counter.lines for counter in counters)))
    for done in range(4 * rounds):
        if done >= rounds and told >= rounds // 4:  # else too many signals came after the end
            break
        number = dice.choice(list(handlers))
        victims = range(job.size) if dice.random() < 0.3 else [dice.randrange(job.size)]
        moments = [dice.randint(1, lines) * (rank in victims) for rank in range(job.size)]
        alarm = Alarm(moments[job.rank], number)
        ending = attempt(alarm)
        if 0 < alarm.line <= alarm.lines:
            assert ending == ("SystemExit", "KeyboardInterrupt")[number == signal.SIGINT], ending
        assert all(signal.getsignal(number) is each for number, each in handlers.items())
        # A signal after the last vote is as one just after the call.
        endings = set(job.from_all(ending))
        assert not {"", "RankFailedError"} <= endings, endings
        told += "RankFailedError" in endings
    call()
    return told
