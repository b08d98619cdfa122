"""The peak of torch code on a GPU, worked out with no GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankmap._core.text import size
from rankmap._placement.own import own_assignment
from rankmap._placement.process import PROCESS
from rankmap._placement.sharers import shares_of
from rankmap.models._gpus import card_of, limit_of
from rankmap.models._source import need


@dataclass(frozen=True)
class Peak:
    """What `dry_run` returns.

    Attributes:
        allocated: The most bytes of live tensors, as `torch.cuda.max_memory_allocated` counts.
        reserved: The most bytes that torch's allocator takes from the driver.
        fits: Whether `reserved` is within this rank's share.
    """

    allocated: int
    reserved: int
    fits: bool
    _lines: Sequence[str] = field(repr=False, compare=False)

    def explain(self) -> str:
        """Split the peak into its parts, and say when it falls and what was assumed.

        Returns:
            A short table.

        Example:
            >>> peak = rankmap.models.dry_run(lambda gpu: torch.empty(1 << 28, device=gpu))
            >>> print(peak.explain())
            The peak is 1.0 GiB, in the set-up, ...
        """
        return "\n".join(self._lines)


def dry_run(step: Callable[[Any], object]) -> Peak:
    """Run `step(device)` on fake tensors, as this rank's GPU would run it, and return its peak.

    It needs no GPU, opens no context, and takes no memory for the tensors. It sends no message.

    Args:
        step: A function of a torch.device. It builds its model and optimizer, and runs a few
            iterations of its loop. Modules and optimizers from outside are left as they were.

    Returns:
        The peak, with `allocated`, `reserved`, `fits` and `explain()`. What the process holds on
        the GPU already is no part of it.

    Raises:
        CannotPredictError: What the step does depends on a tensor's values, or needs a real GPU.
        ImportError: torch isn't installed.

    Example:
        >>> def step(device):
        ...     model = torch.nn.Linear(50_000, 50_000).to(device)
        ...     model(torch.randn(8, 50_000, device=device)).sum().backward()
        >>> rankmap.models.dry_run(step).allocated >> 30
        18
    """
    if not callable(step):
        raise TypeError(f"step is {step!r:.80}; it must be a function that takes a torch.device.")
    if isinstance(step, need("torch").nn.Module):
        raise TypeError(
            f"step is a {type(step).__name__}; it must be a function that takes a torch.device, "
            "and builds and runs the model there."
        )
    from rankmap.models._fake.disguise import device_of_the_block
    from rankmap.models._fake.run import Run
    from rankmap.models._fake.runtime import outside_any_run

    default_device = device_of_the_block()
    with outside_any_run():
        state = PROCESS.state()
        machine, caller = state.machine, state.caller(PROCESS.teams.of(None))
        mine = own_assignment(state, caller.launch)
        card = card_of(machine, mine.gpu, mine.ordinals[0] if mine.gpu else 0)
        recording = Run(card, default_device).record(step)
        shares = shares_of(caller, mine)
        share = shares.nbytes["device"]
        figures = recording.figures(limit_of(machine, mine.gpu, share))

    fits = figures.reserved <= share
    verdict = f"which {'fits' if fits else 'is more than'} this rank's share of {size(share)}"
    lines = [f"The peak is {size(figures.reserved)}, in the {figures.phase}, {verdict}:"]
    lines += [*table_of(figures.parts), *recording.notes]
    if mine.gpu is None:
        lines.append(
            "This rank has no GPU, so that share is the host's. To ask about a GPU, call dry_run "
            'inside rankmap.testing.simulate("1x24GiB").'
        )
    elif mine.gpu.kind != "cuda":
        lines.append("The kernels are counted as CUDA's, and this GPU's may take more.")
    return Peak(figures.allocated, figures.reserved, fits, lines)


def table_of(parts: Mapping[str, int]) -> Iterator[str]:
    for part, nbytes in parts.items():
        yield f"  {part:<18}{size(nbytes):>11}"
