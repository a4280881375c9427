"""Running an exported file on its runtime, and making the report."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._base import Error, InvalidValue, MissingPackage, trees
from ..accuracy.distance import FloatDistance
from ..backend_api import Array, selection, to_numpy
from ..inference.predict import evaluating, native
from ..integer.model import IntegerModel
from ..ir.resolved import NotDeployable, ResolvedGraph
from ..passes.float_graph import remove_quantizers
from ..passes.resolve import resolve
from ..quant.recording import recording
from ..simulate.cursor import Cursor
from ..targets import agreement
from ..targets.agreement import Batch, Export, Feeder, Tally
from ..targets.catalog import TARGETS
from ..targets.file_formats import Format, Request, Written
from ..targets.interface import Interface
from ..targets.programs import builder_for, own_program, own_target
from ..targets.runtimes import RUNTIMES, c_compiler
from ..targets.runtimes.host_c import ports_of
from ..targets.runtimes.process import RuntimeFailed, Session, opened, started
from .convert import other_arithmetic

_FLOAT_SAMPLES, _GROUPED_SAMPLES = 128, 64
# Above this, a float file to time would take too much memory, and ONNX could not hold it.
_MOST_TIMED_WEIGHTS = 2**28
_NPU, _MOST_LISTED = "ethos-u55-128", 5


class ExportCheck:
    def __init__(self, model: Any, resolved: ResolvedGraph, request: Request, format: Format) -> None:
        self._model, self._resolved, self._request, self._format = model, resolved, request, format
        self._own, self._notes = own_target(resolved.graph), list[str]()
        self._runtime, self._grids = self._installed_runtime(), agreement.grids_of(resolved)
        input_grids = {name: self._grids[name] for name in request.sizes.inputs}
        self._feeder = Feeder(request.interface, input_grids, builder_for(self._own).INPUT_ROUNDING)
        try:
            self._program: IntegerModel | None = IntegerModel(
                resolved.graph, own_program(resolved), checks_inputs=False
            )
        except NotDeployable:
            self._program = None

    def _installed_runtime(self) -> str:
        target = self._request.target
        own, *stand_ins = (self._format.RUNTIME,) if target is None else target.runtimes
        if RUNTIMES[own].is_installed or RUNTIMES[own].compiles:
            return own
        wanted, hint = RUNTIMES[own], selection.install_hint(RUNTIMES[own].extra)
        for name in (name for name in stand_ins if RUNTIMES[name].is_installed):
            self._notes.append(
                f"{wanted.label} is not installed, so the file was checked on {RUNTIMES[name].label} instead, whose "
                f"results may differ from it. Where it has a build for this platform, {hint}."
            )
            return name
        raise MissingPackage(f"Checking the file on {wanted.label} needs {' and '.join(wanted.packages)}: {hint}.")

    def run(self, written: Written, batches: Iterable[tuple[Batch, int]], path: str, distance: FloatDistance) -> Export:
        target, notes = self._request.target, self._notes
        if not RUNTIMES[self._runtime].is_installed:
            return _unchecked(written, path)
        tally, worst, first = Tally([self._grids[name] for name in self._resolved.graph.outputs]), None, None
        with self._opened(written) as session:
            for parts, samples in self._grouped(batches):
                batch, first = _joined(parts), first or parts[0]
                expected, before = self._expected(batch), tally.most
                actual = _joined([self._feeder.run(session, part) for part in parts])
                if (shapes := [y.shape for y in actual]) != (wanted := [np.shape(y) for y in expected]):
                    raise RuntimeFailed(f"Its outputs have the shapes {shapes}, where the model's have {wanted}.")
                if tally.samples < _FLOAT_SAMPLES:
                    with evaluating(self._model), np.errstate(all="ignore"):
                        distance.add(native(self._model, tuple(batch)), actual)
                tally.add(samples, actual, expected)
                worst = parts if tally.most > before else worst
            seconds = (
                session.seconds(self._feeder.fed(session, first))
                if first and RUNTIMES[self._runtime].is_timed
                else None
            )
            arena = _arena_of(session) if RUNTIMES[self._runtime].has_arena else written.arena_bytes
            saturates = written.may_saturate and session.process.call("ask_module", "saturates")
        if saturates:
            notes.append("This CPU has no VNNI, so the overflow of int8 weights, described below, can happen here.")
        notes += filter(None, [distance.decisions.describe(), *written.notes])
        is_promised = target is not None and builder_for(self._own) is target.builder and self._program is not None
        differing = self._first_difference(worst) if worst and (is_promised or not tally.agrees) else None
        notes += filter(None, [self._on_arithmetic(None if saturates else differing)])
        if target is not None and target.compiler is not None:
            arena = self._compile(target.compiler, written.content)
        return Export(
            path=path,
            bytes=len(written.content),
            runtime=RUNTIMES[self._runtime].label,
            samples=tally.samples,
            max_lsb=tally.most,
            mean_lsb=tally.mean,
            identical=tally.identical,
            changed=tally.changed,
            agrees=tally.agrees,
            first_difference=None if tally.agrees else differing,
            inputs=session.inputs,
            outputs=session.outputs,
            float_sqnr_db=distance.decibels,
            has_class_scores=agreement.has_class_scores(self._resolved.graph),
            target=None if target is None else target.name,
            notes=notes,
            speedup=self._speedup(first, seconds) if first and seconds else None,
            arena_bytes=arena,
            flash_bytes=written.flash_bytes,
        )

    def _grouped(self, batches: Iterable[tuple[Batch, int]]) -> Iterator[tuple[list[Batch], int]]:
        """For a file with a small fixed batch, several of those at a time: the model is slow on one sample."""
        shapes = list(self._request.sizes.inputs.values())
        fixed = all(None not in shape for shape in shapes) and shapes[0][0]
        most = fixed and self._program and self._program._batch_size and _GROUPED_SAMPLES // fixed
        remaining = iter(batches)
        while group := list(itertools.islice(remaining, most or 1)):
            yield [batch for batch, _ in group], sum(samples for _, samples in group)

    def _on_arithmetic(self, differing: str | None) -> str | None:
        """A note on why the file's results need not be eval mode's."""
        if self._request.target is None:
            names = " or ".join(repr(name) for name, x in TARGETS.items() if x.runtimes[0] == self._runtime)
            return f"Without a target, eval mode rounds in another way than the runtime. Use the target {names}."
        if text := other_arithmetic(self._own, self._request.target):
            return text
        if self._program is None:
            return (
                "The model is not all integers, so eval mode is a simulation in float, which the file is only near to."
            )
        if differing is not None:
            return f"The first node that is not identical is {differing!r}. docs/targets.md says which ops can differ."
        return None

    @contextlib.contextmanager
    def _opened(self, written: Written) -> Iterator[Session]:
        compiler = (
            [c_compiler()] if RUNTIMES[self._runtime].compiles else []
        )  # the process may be older than CC's value
        try:
            with opened(self._runtime, *written.files, *compiler) as session:
                yield session
        except RuntimeFailed as error:
            if compiler:
                fix = "Set CC to a compiler like gcc that builds for this machine, and not to a cross compiler."
                raise InvalidValue(
                    f"{compiler[0][0]!r} could not check the code, so it was not written: {error} {fix}"
                ) from None
            raise _could_not(RUNTIMES[self._runtime].label, "run", error, written.notes) from None

    def _speedup(self, batch: Batch, seconds: float) -> float | None:
        data = remove_quantizers(self._model._as_data())
        if data.graph.quantizers or sum(x.size for x in data.values.values()) > _MOST_TIMED_WEIGHTS:
            return None
        try:
            with opened(self._runtime, self._format.write_in_float(self._request, resolve(data))) as session:
                return session.seconds(self._feeder.fed(session, batch)) / seconds
        except (Error, RuntimeFailed):  # the runtime lacks some float operator, which is no fault of the file
            return None

    def _compile(self, name: str, content: bytes) -> int | None:
        """Compile the file for an NPU. Returns the bytes of SRAM."""
        compiler = RUNTIMES[name]
        if not compiler.is_installed:
            self._notes.append(
                f"{compiler.label} is not installed, so the file was not compiled. The NPU itself has not been run. "
                f"Where it has a build for this platform, {selection.install_hint(compiler.extra)}."
            )
            return None
        try:
            with started(name) as process:
                on_cpu, sram, size = process.call("ask_module", "compile_for", content, _NPU)
        except RuntimeFailed as error:
            raise _could_not(compiler.label, "compile", error) from None
        places = ", ".join(f"{op} at {tensor.rpartition('/')[0] or tensor!r}" for op, tensor in on_cpu[:_MOST_LISTED])
        left = f"left {len(on_cpu)} operator(s) to the CPU: {places}" if on_cpu else "left no operator to the CPU"
        fix = ' With io="int8", inputs and outputs need none.' * (self._request.interface.io == "float")
        self._notes.append(
            f"{compiler.label} compiled the file to {size:,} bytes for an {_NPU}, and {left}.{fix} "
            "The NPU itself has not been run. "
            f"The file is {compiler.label}'s input: compile it for your own NPU."
        )
        return sram or None  # it plans nothing if the NPU gets nothing

    def _expected(self, batch: Batch) -> list[Array]:
        if self._program is not None:
            with recording(False):
                return trees.leaves(self._program(*batch))
        with evaluating(self._model):
            return list(map(to_numpy, trees.leaves(self._model(*native(self._model, tuple(batch))))))

    def _first_difference(self, parts: Sequence[Batch]) -> str | None:
        """The first node that differs from the model, found by exporting a file with every node as an output."""
        expected = self._by_node(_joined(parts))
        nodes = [node for node in self._request.resolved.nodes if node.name in expected]
        results, names = [node.results[0] for node in nodes], [node.name for node in nodes]
        written = self._format.write(dataclasses.replace(self._request, outputs=results, interface=Interface()))
        with self._opened(written) as session:
            feeder = dataclasses.replace(self._feeder, interface=Interface())
            actual = _joined([feeder.run(session, part) for part in parts])
        return agreement.first_differing(names, actual, [expected[x] for x in names], map(self._grids.get, results))

    def _by_node(self, batch: Batch) -> dict[str, Array]:
        seen: dict[str, Array] = {}
        if self._program is not None:
            with recording(True):
                self._program(*batch)
            for step in self._program.steps:
                value, codes = self._program.values[step.outputs[0]], self._program.records[step.name]["output_0"]
                seen[step.name] = (codes.astype(np.float32) - value.zero_point) * np.float32(value.scale or 1)
            return seen
        with evaluating(self._model):
            steps = Cursor.start(self._model, native(self._model, tuple(batch))).steps()
            return {cursor.node: to_numpy(trees.leaves(cursor.result)[0]) for cursor in steps}


def _unchecked(written: Written, path: str) -> Export:
    _, inputs, outputs = ports_of((written.header or b"").decode())
    note = f"There is no C compiler called {c_compiler()[0]!r}. To check the code, install one, or name it in CC."
    sizes: dict[str, Any] = {"arena_bytes": written.arena_bytes, "flash_bytes": written.flash_bytes}
    report = Export(path, len(written.content), "", 0, 0, 0.0, 0.0, 0, False, None, inputs, outputs, **sizes)
    return dataclasses.replace(report, target="c", notes=[note, *written.notes])


def _joined(batches: Sequence[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _could_not(label: str, verb: str, error: RuntimeFailed, notes: Sequence[str] = ()) -> InvalidValue:
    text = f"{label} could not {verb} the file, so it was not written: {error} Change the model, or the target."
    return InvalidValue("\n- ".join([text, *notes]))


def _arena_of(session: Session) -> int | None:
    """TFLite Micro's Python package only prints this."""
    session.process.call("ask_session", "print_allocations")
    found = re.search(r"Arena allocation total (\d+) bytes", session.process.printed())
    return int(found[1]) if found else None
