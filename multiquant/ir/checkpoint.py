"""The checkpoint file. docs/checkpoints.md has its layout."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .._base import Error, InvalidValue, atomic, paths, quote_names
from ..backend_api import Array
from ..quant.formats import FORMATS
from ..quant.refinement import BIAS_OFFSET, WEIGHT_OFFSET, quantizers_with
from ..quant.scheme import scale_shape
from ..quant.spec import Spec, scheme_of
from ..quant.state import initial_state
from . import codec, validation
from .graph import COUNTER, Graph, states_by_owner
from .packed import PackedWeight, unpacked
from .packed_scales import SCALES, expanded
from .weights import GraphWeights

FORMAT_VERSION = 4
# Parsed JSON can take 30 times the memory of its text.
MOST_HEADER_BYTES = 32 * 2**20
_LENGTH_BYTES = 8  # a safetensors file starts with its header's length
_PREFIX = "multiquant."
_RUN_PREFIX = ".run."  # no variable's name starts with a dot
_VERSION_KEY = _PREFIX + "format_version"
_CHECKSUM_KEY = _PREFIX + "checksum"
_ORDER_KEY = _PREFIX + "order"
_PACKED_KEY = _PREFIX + "packed"
_PARTS = ("specs", "graph", "config", "run")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Array]
    specs: dict[str, str]  # of every nn.Quantizer, by path
    graph: Graph | None = None
    config: dict[str, Any] | None = None
    # What `fit` needs to resume.
    run: dict[str, Any] | None = None
    run_state: dict[str, Array] = dataclasses.field(default_factory=dict)
    order: tuple[str, ...] | None = None  # of the state in the model, which safetensors does not keep
    # By quantizer, the weights for which `state` has codes. `read` unpacks them.
    packed: dict[str, PackedWeight] = dataclasses.field(default_factory=dict)

    @property
    def version(self) -> int:
        """The oldest format version that can hold it, so that earlier releases read all that they can."""
        has_floats = any(FORMATS[Spec.parse(spec).format].element for spec in self.specs.values())
        if has_floats or quantizers_with(SCALES, self.state, self.packed):
            return 4
        if self.graph is not None and self.graph.target is not None:
            return 3
        return 2 if self.packed or quantizers_with(WEIGHT_OFFSET, self.state, self.specs) else 1


def write(checkpoint: Checkpoint, path: Path) -> None:
    atomic.write(path, as_bytes(checkpoint))


def as_bytes(checkpoint: Checkpoint) -> bytes:
    """The file's content, which depends on nothing but the checkpoint."""
    parts = {key: getattr(checkpoint, key) for key in _PARTS}
    if checkpoint.graph is not None:
        left_out = {x.variable: np.broadcast_to(0, x.shape) for x in checkpoint.packed.values() if x.variable}
        stored = states_by_owner(checkpoint.state)
        for path in quantizers_with(SCALES, checkpoint.state, checkpoint.packed):
            ranges = expanded(scheme_of(Spec.parse(checkpoint.specs[path]), "weights"), stored[path])
            left_out |= {f"{path}.{name}": value for name, value in ranges.items()}
        _check_readable(checkpoint.graph, checkpoint.state | left_out)
    metadata = {
        _PREFIX + key: json.dumps(codec.encode(part), separators=(",", ":"), allow_nan=False)
        for key, part in parts.items()
        if part is not None
    }
    if checkpoint.order is not None:
        metadata[_ORDER_KEY] = json.dumps(checkpoint.order, separators=(",", ":"))
    if checkpoint.packed:
        metadata[_PACKED_KEY] = json.dumps(codec.encode(checkpoint.packed), separators=(",", ":"))
    state = checkpoint.state | {_RUN_PREFIX + name: value for name, value in checkpoint.run_state.items()}
    arrays = {name: np.array(value, order="C", copy=None) for name, value in state.items()}
    metadata |= {_VERSION_KEY: str(checkpoint.version), _CHECKSUM_KEY: _checksum(arrays, metadata)}
    _check_header_fits(sum(map(len, metadata.values())))  # safetensors has a raw error for a far larger one
    return _with_sorted_metadata(safetensors.numpy.save(arrays, metadata))


def _with_sorted_metadata(content: bytes) -> bytes:
    """safetensors writes the metadata in the order of a hash table, which differs from call to call."""
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    header = json.loads(content[_LENGTH_BYTES:end])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)  # which keeps the arrays aligned
    _check_header_fits(len(text))
    return b"".join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, memoryview(content)[end:]])


def _check_header_fits(size: int) -> None:
    if size > MOST_HEADER_BYTES:
        raise InvalidValue(
            f"This model could not be loaded again, so it is not saved: its graph and names take {size:,} bytes, and "
            f"the limit is {MOST_HEADER_BYTES:,}. Save it in parts, or unroll fewer time steps."
        )


def _check_readable(graph: Graph, state: dict[str, Array]) -> None:
    try:
        validation.check(graph)
    except InvalidValue as error:
        raise InvalidValue(f"This model could not be loaded again, so it is not saved: {error}.") from None
    try:
        _check_state(graph, state)
    except InvalidValue as error:
        raise InvalidValue(
            f"This model could not be loaded again, so it is not saved: {error}. A graph model cannot follow a change "
            "to which variables it has, or to their shapes. Make that change to the float model before mq.quantize."
        ) from None


def _checksum(arrays: dict[str, Array], metadata: dict[str, str]) -> str:
    names = sorted(arrays)
    table = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    texts = [metadata.get(_PREFIX + key) for key in _PARTS]
    texts += [metadata[_PACKED_KEY]] if _PACKED_KEY in metadata else []
    digest = hashlib.sha256(json.dumps([texts, table]).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def read(path: Path) -> Checkpoint:
    name = repr(str(path))
    with paths.reading(path) as file:  # safetensors reports any file that it cannot open as missing
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if MOST_HEADER_BYTES < header_size <= path.stat().st_size:  # past the file's end, it is no header at all
            raise InvalidValue(
                f"{name} has a header of {header_size:,} bytes, and the limit is {MOST_HEADER_BYTES:,}. "
                "Use a file that mq.save wrote."
            )
        state, metadata = _contents(path, name)
        try:
            return _parse(state, metadata)
        except (Error, ValueError, RecursionError) as error:
            raise InvalidValue(f"{name} is damaged: {str(error).rstrip('.')}. Save the model again.") from None


def _contents(path: Path, name: str) -> tuple[dict[str, Array], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_version(metadata.get(_VERSION_KEY), name)
            return {key: file.get_tensor(key) for key in file.keys()}, metadata  # noqa: SIM118 (it is no dict)
    except (safetensors.SafetensorError, TypeError) as error:
        raise InvalidValue(
            f"{name} is cut off, or is not a safetensors file ({error}). Use a whole file that mq.save wrote."
        ) from None


def _check_version(version: str | None, name: str) -> None:
    if version is None:
        raise InvalidValue(
            f"{name} is a safetensors file, but mq.save did not write it. To use its weights, "
            "read it with safetensors and pass the arrays to mq.load_state_dict."
        )
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InvalidValue(
            f"{name} has format version {version!r:.20}, and this multiquant reads up to "
            f"version {FORMAT_VERSION}. Upgrade multiquant."
        )


def _parse(state: dict[str, Array], metadata: dict[str, str]) -> Checkpoint:
    is_as_saved = _CHECKSUM_KEY not in metadata or metadata[_CHECKSUM_KEY] == _checksum(state, metadata)
    specs, graph, config, run = (json.loads(metadata.get(_PREFIX + key, "null")) for key in _PARTS)
    run_state = {
        name.removeprefix(_RUN_PREFIX): state.pop(name) for name in list(state) if name.startswith(_RUN_PREFIX)
    }
    has_specs = isinstance(specs, dict) and all(isinstance(spec, str) for spec in specs.values())
    if not has_specs or not isinstance(config, dict | None):
        raise InvalidValue("its specs or its config are not a JSON object")
    graph = None if graph is None else codec.decode(graph)
    if _PACKED_KEY in metadata:
        packed = codec.read(dict[str, PackedWeight], json.loads(metadata[_PACKED_KEY]), "its packed weights")
        state = unpacked(state, packed, specs, graph)
    if graph is not None:
        _check_state(graph, state)
        if _CHECKSUM_KEY not in metadata:  # with a checksum, the shapes are those that the tracer computed
            validation.check_shapes(graph)
    order = codec.read(tuple[str, ...] | None, json.loads(metadata.get(_ORDER_KEY, "null")), "its order")
    if not is_as_saved:  # last, since the other checks can say what is wrong
        raise InvalidValue("it has been altered since it was saved, as its checksum shows")
    return Checkpoint(state, specs, graph, config, run, run_state, order)


def _check_state(graph: Graph, state: dict[str, Array]) -> None:
    """Check every declared shape against the stored arrays, before anything of that size is allocated."""
    shapes = {name: info.shape for name, info in graph.state.items()}
    if graph.counts_calls:
        shapes[COUNTER] = ()
    for path, info in graph.quantizers.items():
        if (scheme := info.scheme) is not None:
            shape = scale_shape(scheme, info.shape)
            sample = initial_state(scheme, None if shape is None else (1,), info.delay if info.user_placed else 0)
            shapes |= {f"{path}.{name}": (shape or ()) if value.ndim else () for name, value in sample.items()}
    if refined := quantizers_with(WEIGHT_OFFSET, state, [path for path, info in graph.quantizers.items() if info.spec]):
        nodes, uses = graph.by_name(), GraphWeights(graph).uses
        for path in uses.keys() & refined:
            source = uses[path][0].source
            shape = shapes[f"{path}.{WEIGHT_OFFSET}"] = tuple(
                x or 1 for x in (graph.state.get(source) or nodes[source]).shape
            )
            shapes |= {name: shape[-1:] for name in [f"{path}.{BIAS_OFFSET}"] if name in state}
    if wrong := [name for name, shape in shapes.items() if name not in state or state[name].shape != shape]:
        raise InvalidValue(f"the arrays {quote_names(wrong)} are missing or have another shape than its graph says")
