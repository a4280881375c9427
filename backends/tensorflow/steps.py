"""Training steps as graphs."""

from collections.abc import Sequence
from typing import Any

from multiquant.backend_api.contract import Function, Tensor

from . import host
from .framework import tf

# Batches of ever new shapes would spend more time in tracing than they save.
_MOST_TRACES = 4
# Those of a small dense net and its loss. XLA's convolutions on a CPU are up to five times slower than TensorFlow's.
_DENSE_OPERATIONS = {
    *("AddN", "AddV2", "AssignVariableOp", "BiasAdd", "BiasAddGrad", "Cast", "Const", "Equal", "Exp", "Fill"),
    *("FloorDiv", "Identity", "IdentityN", "If", "IsFinite", "Less", "LogSoftmax", "MatMul", "Maximum", "Mean"),
    *("Mul", "Neg", "NoOp", "PartitionedCall", "Placeholder", "Range", "ReadVariableOp", "RealDiv", "Reshape"),
    *("Select", "SelectV2", "StopGradient", "Sub", "Sum", "Tile", "ZerosLike"),
}
_MOST_DENSE_NODES = 1000


def accelerate(step: Function) -> Function:
    graphs: dict[Any, Function] = {}

    def run(*args: Tensor) -> Any:
        key = tuple((arg.dtype, tuple(arg.shape)) for arg in args)
        if key not in graphs:
            graphs[key] = _traced(step, args) if len(graphs) < _MOST_TRACES else step
        return graphs[key](*args)

    return run


def _traced(step: Function, args: Sequence[Tensor]) -> Function:
    try:
        with host.call_state(fixed_modes=True):
            graph = tf.function(lambda *args: step(*args), autograph=False).get_concrete_function(*args)
    except Exception:
        # Python that reads tensors' values works only eagerly. A real fault will be raised there.
        return step
    return _as_one_island(graph, args)


def _as_one_island(graph: Any, args: Sequence[Tensor]) -> Function:
    """In a small dense net, entering each island costs more than its work does."""
    nodes = graph.graph.get_operations()
    has_islands = any("_XlaMustCompile" in node.node_def.attr for node in nodes if node.type == "PartitionedCall")
    if not has_islands or len(nodes) > _MOST_DENSE_NODES or any(node.type not in _DENSE_OPERATIONS for node in nodes):
        return graph
    whole = tf.function(lambda *args: graph(*args), jit_compile=True, autograph=False)
    try:
        whole.experimental_get_compiler_ir(*args)(stage="hlo_serialized")
    except (ValueError, tf.errors.OpError):  # a branch or a function of the user's holds something that XLA lacks
        return graph
    return whole.get_concrete_function(*args)
