"""The most that torch's CPU allocator holds during a call, with the kernels' own scratch."""

from itertools import accumulate

import torch


def peak_of(function, *args, **kwargs):
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        function(*args, **kwargs)
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate(nbytes for _, nbytes in changes))
