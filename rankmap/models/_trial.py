"""Trying a plan on a module before anything is changed.

Between a layer that gives a rank its part of the features and one that takes it, the module's own
code runs on that part. Rehearsals as the first rank and the last, held against a whole one, show
whether the code gives the same values there. Their graphs show which whole parameters work on the
part: each rank then has only its term of their gradients.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from rankmap._batching.oom import is_oom
from rankmap._core.errors import describe_error
from rankmap.models._plan import ELSEWHERE, Split, lineage
from rankmap.models._rehearsal import WHOLE, Part, Rehearsal, leaves_behind, noise
from rankmap.models._source import need

_BATCH = 2, 3  # sequences and tokens
_SIDES = {1: (128,), 2: (28, 32, 224), 3: (16,)}  # of an image, by its dimensions
# What code raises on arguments or shapes that it wasn't written for. Any other error is a fault.
_MISMATCHES = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError),
    *(NameError, RuntimeError, TypeError, ValueError),
)
_WAY_OUT = f"Pass a plan that leaves those layers out, or gathers their outputs. {ELSEWHERE}"


class PlanError(ValueError):
    """The plan would give wrong results or crash."""


class Trial:
    def __init__(self, module: Any, splits: Mapping[str, Split], ranks: int) -> None:
        self.module, self.splits, self.ranks = module, splits, ranks
        self.layers = {
            name: (module.get_submodule(name), split)
            for name, split in splits.items()
            if split.dim is not None
        }
        self.givers = [name for name, split in splits.items() if split.gives_part]
        self.takers = [name for name, split in splits.items() if split.takes_part]
        self.pairs = self._pairs()
        self.names = {parameter: name for name, parameter in module.named_parameters()}
        self.cut = {each for layer, _ in self.layers.values() for each in layer.parameters()}
        self.on_part: set[Any] = set()  # parameters, as is the next
        self.on_whole: set[Any] = set()
        self.is_given_a_part = bool(self.takers and not self.givers)  # until a pass shows

    def _pairs(self) -> dict[str, str]:
        """The smallest modules that hold both a giver and a taker, each with its first giver."""
        around_takers = {outer for taker in self.takers for outer in lineage(taker)}
        pairs: dict[str, str] = {}
        for giver in self.givers:
            if around := [outer for outer in lineage(giver) if outer in around_takers]:
                pairs.setdefault(around[0], giver)
        return pairs

    def run(self) -> list[str]:
        """The whole parameters whose gradients must be summed. PlanError if the plan can't work."""
        torch = need("torch")
        with torch.inference_mode(False), torch.enable_grad():
            self._try("", self.module)
        summed = []
        for parameter, name in self.names.items():
            if parameter not in self.cut and self._needs_summing(name, parameter):
                summed.append(name)
        return summed

    def _try(self, name: str, block: Any) -> None:
        """Rehearse a module or, if no guess at its arguments works, the modules inside it."""
        for inputs in _guesses(block):
            try:
                whole = Rehearsal(self.layers, WHOLE).run(block, _fresh(inputs, WHOLE))
            except _MISMATCHES as error:
                if is_oom(error):
                    raise
                continue
            for rank in (0, self.ranks - 1):
                self._compare(name, block, inputs, whole, Part(rank, self.ranks))
            return
        for key, child in block.named_children():
            inner = f"{name}.{key}" if name else key
            if any(giver.startswith(f"{inner}.") for giver in self.givers):
                self._try(inner, child)

    def _compare(
        self, name: str, block: Any, inputs: list[Any], whole: Rehearsal, part: Part
    ) -> None:
        starts_with_a_taker = bool(whole.calls) and whole.calls[0].split.takes_part
        is_given_a_part = starts_with_a_taker and inputs[0].is_floating_point()
        if block is self.module:
            self.is_given_a_part = is_given_a_part
        inputs = _fresh(inputs, part if is_given_a_part else WHOLE)
        mine = Rehearsal(self.layers, part)
        try:
            mine.run(block, inputs)
        except _MISMATCHES as error:
            if is_oom(error):
                raise
            where = f"after {mine.calls[-1].name}" if mine.calls else "at its start"
            raise PlanError(
                f"{name or type(block).__name__} can't run on one rank's part of the features. A "
                f"trial pass failed {where}, with {describe_error(error)}\n{_WAY_OUT}"
            ) from error
        self._check_values(whole, mine)
        self._follow_gradients(mine, inputs[0], is_given_a_part)

    def _check_values(self, whole: Rehearsal, mine: Rehearsal) -> None:
        if [call.name for call in whole.calls] != [call.name for call in mine.calls]:
            raise _mixes("the order of its layers")
        for theirs, call in zip(whole.calls, mine.calls, strict=True):
            expected = mine.part.of(theirs.input) if call.split.takes_part else theirs.input
            if call.input.shape != expected.shape:
                raise PlanError(
                    f"The plan has {call.name} take an input of shape {tuple(expected.shape)}, but "
                    f"a trial pass gave it {tuple(call.input.shape)}.\nOnly a rowwise layer takes "
                    "the part that a colwise layer gives. Pair them, or use colwise_gather_output "
                    "and rowwise_split_input."
                )
            if not _is_close(call.input, expected):
                raise _mixes(f"the input of {call.name}")
        for expected, output in zip(whole.outputs, mine.outputs, strict=False):
            if output.shape != expected.shape:
                expected = mine.part.of(expected)
            # An output of yet another shape is a part too, such as a cache of the rank's heads.
            if output.shape == expected.shape and not _is_close(output, expected):
                raise _mixes("the output")

    def _follow_gradients(self, mine: Rehearsal, given: Any, is_given_a_part: bool) -> None:
        parts = {call.output for call in mine.calls if call.split.gives_part}
        wholes = {call.output: f"the output of {call.name}" for call in mine.calls}
        for leaf in leaves_behind([given]):
            wholes[leaf] = "the input"
            if is_given_a_part:
                parts.add(leaf)
        on_part = leaves_behind([call.input for call in mine.calls if call.split.takes_part])
        on_whole = leaves_behind([call.input for call in mine.calls if not call.split.takes_part])
        for output in mine.outputs:
            leaves = leaves_behind([output])
            (on_part if leaves & parts else on_whole).update(leaves)
        for leaf, source in wholes.items():
            if leaf in on_part and leaf not in parts:
                raise _misses_terms(source)
        for leaf, parameter in mine.originals.items():
            if parameter in self.cut and (leaf in on_part or leaf in on_whole):
                raise PlanError(
                    f"{self.names[parameter]} is used outside its own layer, where a rank would "
                    f"have only a part of it.\nPass a plan that leaves that layer out. {ELSEWHERE}"
                )
            if leaf in on_part:
                self.on_part.add(parameter)
            if leaf in on_whole:
                self.on_whole.add(parameter)

    def _needs_summing(self, name: str, parameter: Any) -> bool:
        if parameter in self.on_part and parameter in self.on_whole:
            raise _misses_terms(name)
        if parameter in self.on_part or parameter in self.on_whole:
            return parameter in self.on_part
        owner = name.rpartition(".")[0]
        for outer in lineage(owner):
            if outer in self.splits:
                return self.splits[outer].sums_gradients
        beside = [self.pairs[outer] for outer in lineage(owner) if outer in self.pairs]
        if beside and parameter.is_floating_point():
            raise PlanError(
                f"{name} is beside {beside[0]}, and no trial pass reached it, so it is unknown "
                f"whether it works on a rank's part of the features.\nIf it does, give "
                f"{owner!r} the style 'replicated_with_grad_allreduce'; if not, 'replicate'."
            )
        return False


def _mixes(what: str) -> PlanError:
    return PlanError(
        f"In a trial pass, {what} changed when a rank had only its part of the features. The code "
        f"before it works across them, as a norm, a softmax or a fused projection does.\n{_WAY_OUT}"
    )


def _misses_terms(what: str) -> PlanError:
    return PlanError(
        f"The module uses {what} both whole and together with a rank's part of the features, so "
        f"its gradient would miss the other ranks' terms.\n{_WAY_OUT}"
    )


def _guesses(block: Any) -> Iterator[list[Any]]:
    """Arguments that the module may take: tokens, features as wide as a layer takes, or images.

    Any further arguments that it needs are None, or the same again.
    """
    torch = need("torch")
    parameters = inspect.signature(block.forward).parameters
    by_position = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    further = sum(each.default is each.empty for each in by_position[1:])
    tables = [inner for inner in block.modules() if isinstance(inner, torch.nn.Embedding)]
    linears = [inner for inner in block.modules() if isinstance(inner, torch.nn.Linear)]
    firsts = []
    if tables:
        rows = min(table.num_embeddings for table in tables)
        tokens = torch.arange(3, 3 + _BATCH[0] * _BATCH[1], device="cpu").reshape(_BATCH) % rows
        firsts.append(tokens.to(tables[0].weight.device))
    for width, weight in {layer.in_features: layer.weight for layer in linears}.items():
        firsts += [noise((*shape, width), weight, seed=0) for shape in (_BATCH, _BATCH[:1])]
    kinds = torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d
    if convolutions := [inner for inner in block.modules() if isinstance(inner, kinds)]:
        layer = convolutions[0]
        for side in _SIDES[len(layer.kernel_size)]:
            shape = (_BATCH[0], layer.in_channels, *[side] * len(layer.kernel_size))
            firsts.append(noise(shape, layer.weight, seed=0))
    for first in firsts:
        if "decoder_input_ids" in (names := [each.name for each in by_position]):
            yield [first, *[None] * (names.index("decoder_input_ids") - 1), first]
        yield [first, *[None] * further]
        if further:
            yield [first] * (1 + further)


def _fresh(inputs: list[Any], part: Part) -> list[Any]:
    """Copies, which a pass may change. The first is cut to `part`, and is in the graph."""
    first = part.of(inputs[0]).clone().requires_grad_(inputs[0].is_floating_point())
    return [each if each is None else each.clone() for each in (first, *inputs[1:])]


def _is_close(actual: Any, expected: Any) -> bool:
    """Kernels round differently for other shapes. Weights that were never set may give NaN."""
    torch = need("torch")
    if not expected.is_floating_point():
        return bool(torch.equal(actual, expected))
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 2e-3)  # a GPU's TF32 has 10 bits
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    is_finite = expected.isfinite()
    error = (actual - expected)[is_finite].norm()
    return bool(error <= tolerance * expected[is_finite].norm())
