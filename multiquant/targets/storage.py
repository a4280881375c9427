"""The bytes that a layer's weights take: packed at their width, or as a target's file stores them."""

import functools
import math

from ..ir.graph import Graph, Node
from ..passes.sub_pixel import with_zero
from ..quant.scheme import Scheme, scale_shape
from .catalog import Target

_FLOAT_BYTES = 4
# C kernels read weights in words of four bytes, and a few bytes beyond the last one that they use.
LANES, OVERREAD = 4, 12


def stream_bytes(count: int, bits: int) -> int:
    return LANES * math.ceil(math.ceil(count / LANES) * bits / 8) + OVERREAD


def has_depthwise_rows(shape: tuple[int, ...], groups: int) -> bool:
    """Whether C stores these weights four channels to a row. Any others have a row for each output, in whole words."""
    return shape[-2:] == (1, groups) and groups % LANES == 0


def packed_bytes(shape: tuple[int, ...], scheme: Scheme | None) -> int:
    """The size of the codes at their width, and of their scales and zero points."""
    if scheme is None:
        return _FLOAT_BYTES * math.prod(shape)
    scales = math.prod(scale_shape(scheme, shape) or ())
    if scheme.block_scale:
        return math.ceil(math.prod(shape) * scheme.bits / 8) + scales + _FLOAT_BYTES * (scheme.block_scale != "pow2")
    zero_points = math.ceil(scales * scheme.bits / 8) if scheme.has_zero_point else 0
    return math.ceil(math.prod(shape) * scheme.bits / 8) + _FLOAT_BYTES * scales + zero_points


class Storage:
    """How a target's file stores the weights of a graph."""

    def __init__(self, graph: Graph, target: Target | None) -> None:
        self._graph, self._target = graph, target

    def bytes(self, node: Node, shape: tuple[int, ...], scheme: Scheme | None) -> int:
        """The size of the codes and their scales. A file repeats each scale for the bias."""
        target, looks_up, deployed = self._target, node.operation.takes_indices, node.operation.deployed_shape
        if target is None or scheme is None or scheme.element:
            return packed_bytes(shape, scheme)
        if deployed is not None and scheme.has_accumulator:
            given, shape = shape, deployed(node.attrs, shape)
            scheme = with_zero(scheme) if math.prod(shape) > math.prod(given) else scheme
        count = math.prod(shape)
        if target.format == "c":  # only the codes: c/flash.py counts all else
            is_depthwise = has_depthwise_rows(shape, node.attrs.get("groups", 1))
            padding = 0 if is_depthwise or looks_up else shape[-1] * (-math.prod(shape[:-1]) % LANES)
            return stream_bytes(count + padding, scheme.bits)
        if target.format == "tflite" and looks_up:  # the table is stored at the result's scale
            return count * self.code_bytes(node) + _FLOAT_BYTES
        if target.compiler is not None:  # it compresses codes to about their width, and has 6 bytes for a scale
            return math.ceil(count * scheme.bits / 8) + 6 * shape[-1]
        bits = 4 if self.is_packed(node, shape, scheme) else 8 if scheme.qmax - scheme.qmin < 256 else 16
        scales, repeats = (
            math.prod(scale_shape(scheme, shape) or ()),
            1 + (scheme.granularity != "group" and not looks_up),
        )
        zero_points = scales * math.ceil(bits / 8) * (scheme.has_zero_point and target.format == "onnx")
        return math.ceil(count * bits / 8) + repeats * _FLOAT_BYTES * scales + zero_points

    def is_packed(self, node: Node, shape: tuple[int, ...], scheme: Scheme) -> bool:
        """Whether the file has two weights in each byte."""
        target = self._target
        if target is None or (node.op, scheme.granularity) not in target.packs:
            return False
        if target.format == "onnx":
            return scheme.bits <= 4
        fits = (scheme.qmax - scheme.qmin if scheme.has_zero_point else scheme.qmax) <= 7 and self.code_bytes(node) == 1
        # Rows of an odd length would share a byte, which kernels read in different ways.
        has_whole_rows = len(shape) > 2 or shape[0] % 2 == 0
        extra = target.most_ram_to_unpack
        return fits and has_whole_rows and (extra is None or math.prod(shape) <= self._spare_ram[node.name] + extra)

    def code_bytes(self, node: Node) -> int:
        """The width of the codes that a TFLite operator computes with: 2 if its input or result has over 8 bits."""
        source = self._makers.get(str(node.inputs[0])) if node.inputs else None
        infos = (self._graph.quantizers.get(x.result_quantizer or "") for x in (node, source or node))
        return 1 + any(info and info.scheme and info.scheme.bits > 8 for info in infos)

    @functools.cached_property
    def _makers(self) -> dict[str, Node]:
        activations = self._graph.activations()
        return {node.result: node for node in self._graph.main_nodes if node.name in activations}

    @functools.cached_property
    def _spare_ram(self) -> dict[str, int]:
        """For each node, how many values fewer are live while it runs than at the peak, for one sample."""
        last_reads = {name: node.name for node in self._makers.values() for name in node.inputs}
        live, counts = dict[str, int](), {}
        for result, node in self._makers.items():
            live[result] = math.prod(size or 1 for size in node.shape)
            counts[node.name] = sum(live.values())
            live = {name: size for name, size in live.items() if last_reads.get(name) != node.name}
        peak = max(counts.values())
        return {name: peak - count for name, count in counts.items()}
