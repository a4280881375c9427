"""Fuzz targets for the parsers that multiquant has of its own. Each takes bytes, and may raise only an mq.Error.

The tests run them briefly. For a real search: pip install atheris, and then

    MULTIQUANT_BACKEND=numpy python tests/fuzz.py spec|text_proto|graph -max_total_time=180
"""

import contextlib
import functools
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import safetensors.numpy

import multiquant as mq

FOLDER = tempfile.TemporaryDirectory()
SPEC_WORDS = "int uint dorefa binary ternary float / / / channel group token ema fixed percentile learned dynamic pow2 full narrow ( ) , . - e nan inf 0 1 4 8 16 99"  # noqa: E501
PROTO_WORDS = 'graph_rewriter{quantization{ quant_configs{op_name:"a" { } } < > [ ] : , ; " \\ # delay: weight_bits: activation_bits: symmetric: quant_op_name: fixed_range: min: max: true 0x 1e999 nan - . 0 8 "a/b"'  # noqa: E501
ODD = [None, True, 0, 1, -1, 2, 3, 2**20, 10**12, 10**30, 0.5, "", ".", "float", [], [[]], {}, {"float": "nan"}]


def as_text(data, words):
    """High bytes stand for the language's words, so that the search gets past its first token."""
    choices = words.split()
    return "".join(chr(byte) if byte < 128 else choices[byte % len(choices)] for byte in data)


def spec(data):
    with contextlib.suppress(mq.Error):
        parsed = mq.Spec.parse(as_text(data, SPEC_WORDS))
        assert mq.Spec.parse(str(parsed)) == parsed
        quantizer = mq.nn.Quantizer(parsed, role=("weights", "activations")[len(data) % 2], channels=(3, 2))
        assert np.isfinite(mq.to_numpy(quantizer(np.arange(6.0).reshape(3, 2) - 2))).all()


def text_proto(data):
    path = Path(FOLDER.name, "fuzz.pbtxt")
    path.write_bytes(data[1:] if data[:1] == b"\0" else as_text(data, PROTO_WORDS).encode())
    with contextlib.suppress(mq.Error):
        mq.Config.load(path)


@functools.cache
def checkpoints():
    from multiquant.conformance import graphs

    found, path = [], Path(FOLDER.name, "seed")
    names = (
        "conv2d",
        "dense with ReLU6",
        "lstm",
        "slice",
        "pad",
        "upsample",
        "resize",
        "avg_pool2d",
        "concat",
        "embedding",
        "sum",
    )
    for name in names:
        mq.save(graphs.quantized(graphs.OPERATIONS[name], 1)[0], path)
        with safetensors.safe_open(path, "numpy") as file:
            metadata = {key: text for key, text in file.metadata().items() if key != "multiquant.checksum"}
        found.append((metadata, safetensors.numpy.load_file(path)))
    return found


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)):
            yield from places(tree[key])


def graph(data):
    """A real file without its checksum, in which parts of the graph are deleted, swapped or made odd."""
    metadata, state = checkpoints()[data[0] % len(checkpoints()) if data else 0]
    tree = json.loads(metadata["multiquant.graph"])
    for start in range(1, min(len(data), 17) - 3, 4):
        spots, (high, low, how, what) = list(places(tree)), data[start : start + 4]
        parent, key = spots[(high * 256 + low) % len(spots)]
        other, name = spots[(how * 256 + what) % len(spots)]
        if how % 8 == 0:
            del parent[key]
        else:
            parent[key] = json.loads(json.dumps(ODD[what % len(ODD)] if how % 2 else other[name]))
    path = Path(FOLDER.name, "fuzz.safetensors")
    safetensors.numpy.save_file(state, path, metadata | {"multiquant.graph": json.dumps(tree)})
    with contextlib.suppress(mq.Error), warnings.catch_warnings(action="ignore"):
        model = mq.load(path)
        str(mq.summary(model))
        if all(np.prod([size or 1 for size in node.shape]) < 10**5 for node in model._graph.nodes):
            inputs = tuple(np.ones([size or 2 for size in x.shape], x.dtype) for x in model._graph.inputs)
            mq.predict(model, inputs)
            mq.convert(model)(inputs)


if __name__ == "__main__":
    import atheris

    target = globals()[sys.argv.pop(1)]
    for _ in range(2):
        target(b"int8")  # loads the modules
    atheris.instrument_all()
    atheris.Setup([*sys.argv, "-timeout=20", "-rss_limit_mb=1500"], target)
    atheris.Fuzz()
