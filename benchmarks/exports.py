"""Exported files on their runtimes, with default options.

    python benchmarks/exports.py agreement FOLDER    the reference net, on Fashion-MNIST's 10,000 test images
    python benchmarks/exports.py residual FOLDER     the accuracy of a net of 8 residual blocks
    python benchmarks/exports.py reference FOLDER    the reference net on LiteRT's reference kernels
    python benchmarks/exports.py operations FOLDER   each operation that is not identical
    python benchmarks/exports.py speed FOLDER        against float, and ONNX Runtime's quantize_static

FOLDER keeps the trained nets, which are made if it lacks them. Exits with 1 if a target is missed.
"""

import functools
import importlib
import sys
from pathlib import Path

import numpy as np
from reference import FRAMEWORKS, RECIPE, checkpoint, main, medians, on, reference_net

import multiquant as mq
from multiquant import nn, ops

FORMATS = ("onnx", "tflite")
RUNTIMES = {".onnx": "onnx_runtime", ".tflite": "litert"}
LEAST_IDENTICAL, MOST_CHANGED, MOST_STEPS, MOST_ACCURACY_LOSS, MOST_TIME_RATIO = 0.99, 5, 2, 0.1, 1.1


def reports(path, data):
    x = mq.datasets.fashion_mnist(data)[1][0]
    return [mq.export(mq.load(path), path.with_suffix(f".{suffix}"), check=x) for suffix in FORMATS]


def agreement(args):
    nets = [(name, bits, "") for name in FRAMEWORKS for bits in (8, 4)]
    for name, bits, options in [*nets, *((name, 8, "/pow2") for name in FRAMEWORKS), ("torch", 4, "/pow2")]:
        for report in on("numpy", reports, checkpoint(args.folder, name, bits, options, args.data), args.data):
            is_close = report.identical >= (1 if options else LEAST_IDENTICAL) and report.changed <= MOST_CHANGED
            yield str(report), is_close and (bits < 8 or report.max_lsb <= MOST_STEPS)


def on_reference_kernels(path, data):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    x, y = mq.datasets.fashion_mnist(data)[1]
    file = mq.export(model := mq.load(path), path.with_suffix(".tflite")).path
    run = Interpreter(file, experimental_op_resolver_type=OpResolverType.BUILTIN_REF).get_signature_runner()
    theirs, ours = np.concatenate([run(input=part)["output"] for part in np.split(x, 100)]), mq.predict(model, x)
    changed, accuracies = (
        np.sum(theirs.argmax(1) != ours.argmax(1)),
        [np.mean(s.argmax(1) == y) for s in (theirs, ours)],
    )
    return "{:.2%} identical, {} predictions changed; accuracy {:.2%}, against {:.2%}".format(
        np.mean(theirs == ours), changed, *accuracies
    )


def reference(args):
    for bits in (8, 4):
        path = checkpoint(args.folder, "torch", bits, data=args.data)
        yield f"{bits} bits: {on('numpy', on_reference_kernels, path, args.data)}", True


def train_residual(path, data):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*conv(16, 16), nn.ReLU(), *conv(16, 16))

        def forward(self, x):
            return ops.relu(self.body(x) + x)

    def conv(inputs, outputs, stride=1):
        return nn.Conv2d(inputs, outputs, 3, stride=stride, padding=1, bias=False), nn.BatchNorm(outputs)

    (x, y), _ = mq.datasets.fashion_mnist(data)
    mq.seed(0)
    stem = *conv(1, 16, 2), nn.ReLU(), *conv(16, 16, 2), nn.ReLU()
    model = mq.quantize(nn.Sequential(*stem, *(Block() for _ in range(8)), nn.Flatten(), nn.Linear(784, 10)), example=x)
    mq.fit(model, (x, y), **RECIPE | {"epochs": 1}, progress=False)
    mq.save(model, path)


def session(path):
    runtime = importlib.import_module(f"multiquant.targets.runtimes.{RUNTIMES[path.suffix]}")
    return runtime.Session(path.read_bytes())


def residual_accuracies(path, data):
    x, y = mq.datasets.fashion_mnist(data)[1]
    found = [(report, session(Path(report.path)).run([x])[0]) for report in reports(path, data)]
    return mq.evaluate(mq.load(path), (x, y))["accuracy"], [(r, np.mean(s.argmax(1) == y)) for r, s in found]


def residual(args):
    path = Path(args.folder, "residual.safetensors")
    if not path.exists():
        on("torch", train_residual, path, args.data)
    ours, files = on("numpy", residual_accuracies, path, args.data)
    for report, accuracy in files:
        yield f"{report} Accuracy {accuracy:.2%}, against {ours:.2%}.", 100 * (ours - accuracy) <= MOST_ACCURACY_LOSS


def operation_reports(folder):
    from multiquant.conformance import graphs

    found = {}
    for name, recipe in graphs.OPERATIONS.items():
        for suffix in FORMATS[:1] if name == "lstm" else FORMATS:
            for spec in ("", "/pow2"):
                models = [
                    graphs.quantized(recipe, s, mq.Config(f"int8/channel{spec}", f"uint8{spec}"), 32) for s in range(20)
                ]
                found[name, suffix, spec] = [mq.export(q, Path(folder, f"op.{suffix}"), check=x) for q, x in models]
    return found


def operations(args):
    for key, found in on("numpy", operation_reports, args.folder).items():
        if most := max(report.max_lsb for report in found):
            yield f"{' '.join(key)}: {np.mean([r.identical for r in found]):.3%} identical, {most} step(s)", most <= 1


def native_net():
    """The reference net in torch, as a user of quantize_static would have it."""
    import torch

    layers, channels = [], 1
    for width, stride in ((16, 1), (32, 2), (32, 1), (64, 2)):
        layers += [torch.nn.Conv2d(channels, width, 3, stride, 1), torch.nn.ReLU()]
        channels = width
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(7 * 7 * channels, 10)).eval()


def write_peers(folder, x):
    import torch
    from onnxruntime import quantization

    x, plain = x.transpose(0, 3, 1, 2), Path(folder, "float.onnx")
    names = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}}
    torch.onnx.export(native_net(), torch.tensor(x), plain, dynamo=False, **names)
    for kind in ("QUInt8", "QInt8"):
        feed = iter([{"input": x}])
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _, f=feed: next(f, None)})
        types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType[kind]}
        options = {"per_channel": True, "extra_options": {"WeightSymmetric": True}}
        quantization.quantize_static(plain, Path(folder, f"{kind}.onnx"), reader(), **types, **options)


def write_float_tflite(folder):
    import keras
    import tensorflow as tf

    layers = [keras.layers.Conv2D(w, 3, s, "same", activation="relu") for w, s in ((16, 1), (32, 2), (32, 1), (64, 2))]
    net = keras.Sequential([keras.Input((28, 28, 1)), *layers, keras.layers.Flatten(), keras.layers.Dense(10)])
    Path(folder, "float.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(net).convert())


def time_files(folder, x):
    ours = mq.calibrate(mq.quantize(reference_net(), example=x), x)
    for suffix in FORMATS:
        mq.export(ours, Path(folder, f"ours.{suffix}"))
    names = ("ours.onnx", "QUInt8.onnx", "QInt8.onnx", "float.onnx", "ours.tflite", "float.tflite")
    times = {}
    for size in (1, len(x)):
        batches = {
            name: x[:size] if "ours" in name or "tflite" in name else x[:size].reshape(-1, 1, 28, 28) for name in names
        }
        # Each runs for a while, since a session's idle threads spin for some time after it.
        repeats = max(20, 1000 // size)

        def run(file, batch, repeats=repeats):
            for _ in range(repeats):
                file.run([batch])

        calls = [functools.partial(run, session(Path(folder, name)), batches[name]) for name in names]
        times[size] = dict(zip(names, medians(calls, rounds=9), strict=True))
    return times


def speed(args):
    x = mq.datasets.fashion_mnist(args.data)[1][0][:128]
    on("torch", write_peers, args.folder, x)
    on("tensorflow", write_float_tflite, args.folder)
    for size, t in on("numpy", time_files, args.folder, x).items():
        same, signed = (t["ours.onnx"] / t[f"{kind}.onnx"] for kind in ("QUInt8", "QInt8"))
        line = f"batch {size}: ONNX takes {same:.2f} of quantize_static's time ({signed:.2f} with its int8 weights)"
        yield line, same <= MOST_TIME_RATIO
        for suffix in FORMATS:
            yield (
                f"batch {size}: {suffix} is {t[f'float.{suffix}'] / t[f'ours.{suffix}']:.2f} times as fast as float",
                True,
            )


if __name__ == "__main__":
    sys.exit(main(__doc__, agreement, residual, reference, operations, speed))
