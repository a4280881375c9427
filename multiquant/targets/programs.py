"""A model as a target runs it, or an error that names what the target cannot run."""

import dataclasses

import numpy as np

from .._base import listed
from ..backend_api import is_float
from ..integer.builder import Builder
from ..integer.lowering import lower, lower_all
from ..integer.program import Program
from ..ir.graph import Graph, Node, QuantizerInfo
from ..ir.model import Model
from ..ir.resolved import NotDeployable, ResolvedGraph
from ..passes.blocks import cores, positional
from ..passes.fold_padding import fold_padding
from ..passes.resolve import resolve
from ..quant.scheme import scale_shape
from ..quant.spec import Spec
from ..quant.state import initial_state
from .catalog import MOST_TFLITE_AXES, TARGETS, Target, most_tflite_axes, target_named


def own_target(graph: Graph) -> Target | None:
    return target_named(graph.target)


def builder_for(target: Target | None) -> type[Builder]:
    return Builder if target is None else target.builder


def takes_float(target: Target, graph: Graph) -> bool:
    """Whether the target's file may compute some of this graph's nodes in float, without a quantizer."""
    return target.activations.takes_float or _has_float_blocks(target, graph)


def _has_float_blocks(target: Target, graph: Graph) -> bool:
    return target.conventions.in_blocks is not None and bool(cores(graph))


def cannot_run(target: Target, problems: dict[str, str]) -> NotDeployable:
    text = listed(f"The target {target.name!r} cannot run this model:", problems)
    return NotDeployable(text + "\nFor ONNX, use the target 'onnxruntime'." * ("to ONNX" in text))


def fitted(resolved: ResolvedGraph, target: Target | None) -> ResolvedGraph:
    """The graph from which the target's program and file are made."""
    if target is None:
        return resolved
    if problems := _not_taken(resolved.graph, target):
        raise cannot_run(target, problems)
    return fold_padding(resolved)


def program_for(resolved: ResolvedGraph, target: Target | None) -> Program:
    return lower(fitted(resolved, target), builder_for(target))


def own_program(resolved: ResolvedGraph) -> Program:
    """The program that eval mode runs."""
    return program_for(resolved, own_target(resolved.graph))


def check_runs(model: Model) -> None:
    """Raise unless the model's target can run it, whatever ranges it comes to have."""
    if (target := own_target(model.graph)) is None:
        return
    problems = _not_taken(model.graph, target)
    if not problems and not takes_float(target, model.graph):
        builder, problems = lower_all(fold_padding(resolve(with_any_ranges(model))), target.builder)
        problems = {name: text for name, text in problems.items() if name in builder.permanently_refused}
    if problems:
        raise cannot_run(target, problems)


def with_any_ranges(model: Model) -> Model:
    """The model with finite weights and first ranges, and without range rules that take time."""
    quantizers: dict[str, QuantizerInfo] = {}
    values = {name: np.nan_to_num(model.values[name], posinf=0, neginf=0) for name in model.graph.state}
    for path, info in model.graph.quantizers.items():
        if info.scheme and info.scheme.for_weights and info.scheme.is_affine:
            info = dataclasses.replace(
                info, spec=str(dataclasses.replace(Spec.parse(str(info.spec)), range="last", range_args=()))
            )
        if scheme := (quantizers.setdefault(path, info)).scheme:
            state = initial_state(scheme, scale_shape(scheme, info.shape), 0) | {"seen": np.ones(())}
            values |= {f"{path}.{name}": value for name, value in state.items()}
    return dataclasses.replace(model, values=values).with_graph(quantizers=quantizers)


def _not_taken(graph: Graph, target: Target) -> dict[str, str]:
    """By node, why the target's record does not allow it."""
    problems, activations = {}, graph.activations() - graph.surrogates()
    # A file of fixed sizes holds what depends only on positions as constants.
    constants, in_float = positional(graph) if target.has_fixed_sizes else (), _has_float_blocks(target, graph)
    for node in graph.main_nodes:
        if node.name not in activations or node.name in constants:
            continue
        own = None if node.rounding in ("kept", "shared") else node.result_quantizer
        paths = {*node.weight_quantizers.values(), own, *node.inner_quant.values()}
        if node.op not in target.ops:
            others = " or ".join(repr(name) for name, other in TARGETS.items() if node.op in other.ops)
            fix = f", or use the target {others}" if others else ""
            problems[node.name] = (
                f"needs the op {node.op}, which it lacks. Write it with the ops of docs/targets.md{fix}"
            )
        elif target.format == "tflite" and (len(node.shape) > most_tflite_axes(node.op) or 0 in node.shape):
            problems[node.name] = f"has shape {node.shape}. Give it 1 to {MOST_TFLITE_AXES} axes, none of size 0"
        elif target.on_indices is not None and not is_float(node.dtype) and node.op not in target.on_indices:
            problems[node.name] = f"needs the op {node.op} on whole numbers, which it lacks. Do that before the model"
        elif node.op in target.only_8_bits and not in_float and _bits_of(graph, wide := _with_codes(graph, node)) > 8:
            fix = f'overrides={{"{wide.name}": {{"activations": "uint8"}}}}'
            problems[node.name] = f"needs the op {node.op}, which it has only for up to 8 bits. Use {fix}"
        for path in sorted(filter(None, paths)):
            if in_float and _needs_no_codes(graph.quantizers[path], target):
                continue
            if problem := _spec_problem(node.name, path, graph.quantizers[path], target):
                problems.setdefault(node.name, problem)
    return problems


def _needs_no_codes(info: QuantizerInfo, target: Target) -> bool:
    """Whether it is what placement gives a transformer's blocks: 16 bits, or a range that the runtime measures."""
    if info.role == "weights" or info.scheme is None or info.user_placed:
        return False
    is_wide = info.scheme.bits == 16 and info.scheme.is_static_per_tensor and not target.conventions.is_signed_if_wide
    return is_wide or info.spec == str(target.conventions.narrowed(Spec.parse("uint8")))


def _with_codes(graph: Graph, node: Node) -> Node:
    """The node or, if it gives whole numbers as an argmax does, the one that gives its input."""
    if is_float(node.dtype):
        return node
    return next((other for other in graph.main_nodes if other.result == node.inputs[0]), node)


def _bits_of(graph: Graph, node: Node) -> int:
    info = graph.quantizers.get(node.result_quantizer or "")
    return info.scheme.bits if info and info.scheme else 0


def _spec_problem(name: str, path: str, info: QuantizerInfo, target: Target) -> str | None:
    if info.scheme is None:
        return f"has the custom quantizer {path!r}, whose integers cannot be known. Use a spec in its place"
    if (target.weights if info.role == "weights" else target.activations).takes(info.scheme):
        return None
    stays_wide = info.scheme.bits > 8 and target.conventions.is_signed_if_wide
    spec = (
        f"int{min(max(info.scheme.bits, 2), 8)}/channel"
        if info.role == "weights"
        else "int16/full"
        if stays_wide
        else "uint8"
    )
    fix = f'"{spec}" in the config, or in overrides={{"{name}": {{"{info.role}": "{spec}"}}}}'
    fix = f'"{spec}" for the model\'s own quantizer {path!r}' if info.user_placed else fix
    return f"has {info.spec!r} {info.role}, which it does not take. Use {fix}"
