"""Running an exported file, and comparing its outputs with the model's."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..backend_api import Array, Shape
from ..integer.builder import value_on
from ..integer.interpreter import quantized
from ..integer.program import InputRounding
from ..ir.graph import Graph
from ..ir.resolved import ResolvedGraph, ResolvedNode
from ..ops.record import Scale
from ..quant.codes import Grid
from .interface import Interface, output_names
from .ports import Port
from .runtimes.process import Session
from .sizes import Sizes

# Tolerances for `Tally.agrees`. A runtime's float scales flip a few codes, and a deep network spreads those
# differences. A wrong kernel causes far larger ones.
MOST_MEAN_STEPS, MOST_CHANGED, CLEAR_LEAD = 2.0, 0.01, 8
_RANDOM_SAMPLES, _RANDOM_VALUES = 64, 2**20
Batch = Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Export:
    """What `mq.export` wrote, and how well the file agrees with the model on the real runtime.

    Attributes:
        samples: The number of samples that were compared. It is 0 for C code that no compiler could check.
        max_lsb, mean_lsb: The largest and the mean difference of an output, in quantization steps.
        identical: The fraction of output values that are equal.
        changed: How often the argmax over the first output's last axis differs. For class scores, those are the
            changed predictions.
        agrees: Whether the differences are within the bounds that docs/export.md states.
        first_difference: If `agrees` is false, the first node whose output differs.
        inputs, outputs: The file's inputs and outputs, each with `name`, `shape`, `dtype`, `scale` and `zero_point`.
        float_sqnr_db: The SQNR of the file against the model without its quantizers, in dB. It is the lowest of any
            output, or of any branch that is concatenated into one. None if no output is a float.
        has_class_scores: Whether the first output holds class scores, or None if the graph does not tell.
        target: The target that the file is for, or None.
        notes: What else to know: where the file will not load or will be slow, and what was not checked.
        speedup: How many times as fast as the float model the file ran on this machine, or None if that was not timed.
        arena_bytes: For a microcontroller's target, the RAM that the runtime needs. Otherwise None.
        flash_bytes: For C, the size of the weights and all other constants on a 32-bit machine. Otherwise None.
    """

    path: str
    bytes: int
    runtime: str
    samples: int
    max_lsb: int
    mean_lsb: float
    identical: float
    changed: int
    agrees: bool
    first_difference: str | None
    inputs: list[Port]
    outputs: list[Port]
    float_sqnr_db: float | None = None
    has_class_scores: bool | None = None
    target: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    speedup: float | None = None
    arena_bytes: int | None = None
    flash_bytes: int | None = None

    def __str__(self) -> str:
        share = np.floor(self.identical * 1e4) / 100  # round down, so that 100% means all
        changed = f"{self.changed} prediction(s) changed"
        ending = {True: f", and {changed}.", None: f". If they are class scores, {changed}.", False: "."}
        distance = f" Against the float model, its SQNR is {self.float_sqnr_db or 0:z.1f} dB."
        speed = f" It ran at {self.speedup or 0:.2g} times the float model's speed." * (self.speedup is not None)
        arena = f" Its arena takes {self.arena_bytes or 0:,} bytes." * (self.arena_bytes is not None)
        farthest = f", none is over {self.max_lsb} step(s) away" * (self.max_lsb > 0)
        checked = (
            f" On {self.runtime}, over {self.samples:,} samples, {share:.2f}% of outputs are identical to the "
            f"quantized model's{farthest}{ending[self.has_class_scores]}{distance * (self.float_sqnr_db is not None)}"
        )
        size = f"{self.bytes:,} bytes" if self.flash_bytes is None else f"{self.flash_bytes:,} bytes of constants"
        text = f"{self.path}: {size}.{checked if self.samples else ' It has not been checked.'}{speed}{arena}"
        return "\n".join([text, *(f"- {note}" for note in self.notes)])


def has_class_scores(graph: Graph) -> bool | None:
    """Whether the first output holds class scores. A last layer's bare results may be logits, or anything else."""
    nodes, packing = graph.by_name(), graph.packing
    output = node = nodes[graph.outputs[0]]
    if len(output.shape) < 2 or output.shape[-1] == 1:
        return False
    while node.passes_on or node.quantizer or node.operation.scale is Scale.REROUND or node.operation.folds:
        if node.operation.clamp or node.inputs[0] not in nodes:
            return False
        node = nodes[str(node.inputs[0])]
    is_named_so = isinstance(packing, tuple) and packing[0] == "dict" and packing[2][0] == "logits"
    if is_named_so or node.operation.scale is Scale.PROBABILITY:
        return True
    is_reconstruction = output.shape == graph.inputs[0].shape
    return None if node.operation.is_layer and len(output.shape) == 2 and not is_reconstruction else False


def grids_of(resolved: ResolvedGraph) -> dict[str, Grid | None]:
    """Each result's grid by name, or None if the result has no static per-tensor scale."""
    pairs = (pair for node in resolved.nodes for pair in zip(node.results, node.grids, strict=True))
    return {name: grid if grid and grid.is_static_per_tensor else None for name, grid in pairs}


@dataclasses.dataclass(frozen=True)
class Feeder:
    """Runs a file as the model is called: on floats and in the model's layout, whatever the file's own are.

    Attributes:
        grids: By input name, what quantizes it for an integer port, with `rounding`.
    """

    interface: Interface
    grids: dict[str, Grid | None]
    rounding: InputRounding

    def fed(self, session: Session, inputs: Batch) -> list[Array]:
        found = []
        for port, x, (name, grid) in zip(session.inputs, inputs, self.grids.items(), strict=True):
            if port.scale is not None and grid is not None:
                x = quantized(value_on(grid, name, ()), x, self.rounding) + port.zero_point
            found.append(np.array(x.transpose(self.interface.orders.get(name, range(x.ndim))), port.dtype, order="C"))
        return found

    def run(self, session: Session, inputs: Batch) -> list[Array]:
        found, results = [], session.run(self.fed(session, inputs))
        for port, y, name in zip(session.outputs, results, output_names(len(results)), strict=True):
            y = y if port.scale is None else (y.astype(np.float32) - port.zero_point) * np.float32(port.scale)
            found.append(y.transpose(np.argsort(self.interface.orders[name])) if name in self.interface.orders else y)
        return found


def steps_apart(actual: Array, expected: Array, grid: Grid | None) -> Array:
    """The differences in quantization steps. Without a grid, a step is 1/255 of the range of `expected`."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = expected[np.isfinite(expected)]
    step = float(grid.scale) if grid else (finite.max(initial=0) - finite.min(initial=0)) / 255 or 2.0**-20
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(same, 0, np.nan_to_num(np.rint(np.abs(actual - expected) / step), nan=2**16, posinf=2**16))


def _in_8_bit_steps(grid: Grid | None) -> float:
    """The factor that converts steps finer than 8 bits to 8-bit steps, since a runtime's float32 cannot match them."""
    return 2.0 ** min(8 - grid.scheme.bits, 0) if grid else 1.0


class Tally:
    def __init__(self, grids: Sequence[Grid | None]) -> None:
        self.samples = self.most = self.changed = 0
        self._grids = grids
        self._values = self._equal = self._predictions = self._clear_changes = 0
        self._total = 0.0

    def add(self, samples: int, actual: Batch, expected: Batch) -> None:
        self.samples += samples
        for y, wanted, grid in zip(actual, expected, self._grids, strict=True):
            steps = steps_apart(y, wanted, grid)
            self.most = max(self.most, int(steps.max(initial=0)))
            self._total += steps.sum() * _in_8_bit_steps(grid)
            self._values, self._equal = self._values + steps.size, self._equal + int((steps == 0).sum())
        if expected[0].ndim > 1 and expected[0].shape[-1] > 1:
            picked, best = actual[0].argmax(-1)[..., None], expected[0].argmax(-1)[..., None]
            now, before = (np.take_along_axis(expected[0], index, -1) for index in (picked, best))
            self._predictions, self.changed = self._predictions + best.size, self.changed + int((picked != best).sum())
            leads = steps_apart(now, before, self._grids[0]) * _in_8_bit_steps(self._grids[0])
            self._clear_changes += int((leads > CLEAR_LEAD).sum())

    @property
    def identical(self) -> float:
        return self._equal / max(self._values, 1)

    @property
    def mean(self) -> float:
        return float(self._total / max(self._values, 1))

    @property
    def agrees(self) -> bool:
        return self.mean <= MOST_MEAN_STEPS and self._clear_changes <= MOST_CHANGED * self._predictions


def random_batches(resolved: ResolvedGraph, sizes: Sizes) -> Iterator[tuple[Batch, int]]:
    """Yield (random in-range inputs, sample count) at each size in `sizes.accepted_trials`, and then more."""
    generator, nodes = np.random.default_rng(0), [node for node in resolved.nodes if node.is_input]
    highest = resolved.highest_indices()

    def draw(node: ResolvedNode, shape: Shape) -> Array:
        grid = node.grids[0]
        if node.name in highest or node.dtype != "float32":
            return generator.integers(highest.get(node.name, 1) + 1, size=shape).astype(node.dtype)
        if grid is None or not grid.scale.size:
            return generator.uniform(-1, 1, shape).astype(np.float32)
        low, high = ((end - grid.zero_point) * grid.scale for end in (grid.scheme.qmin, grid.scheme.qmax))
        return generator.uniform(low, high, shape).astype(np.float32)

    first = sizes.trials[0]
    count = min(_RANDOM_SAMPLES, _RANDOM_VALUES // sum(int(np.prod(first[node.name])) for node in nodes))
    done = 0
    for trial in sizes.accepted_trials:
        yield [draw(node, trial[node.name]) for node in nodes], trial[nodes[0].name][0]
        done += trial[nodes[0].name][0]
    while done < count:
        rows = sizes.inputs[nodes[0].name][0] or count - done
        yield [draw(node, (sizes.inputs[node.name][0] or rows, *first[node.name][1:])) for node in nodes], rows
        done += rows


def first_differing(names: Iterable[str], actual: Batch, expected: Batch, grids: Iterable[Grid | None]) -> str | None:
    found = zip(names, actual, expected, grids, strict=True)
    return next((name for name, y, wanted, grid in found if steps_apart(y, wanted, grid).any()), None)
