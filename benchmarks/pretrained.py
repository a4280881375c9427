"""Native and pretrained models: accuracy against ONNX Runtime's quantizer, and the cost of tracing.

    python benchmarks/pretrained.py [--crops N] [PART ...]

| Part | What it measures |
|---|---|
| accuracy | microsoft/resnet-50 on crops of photographs, against `quantize_static`; both exported files |
| bits | The same model's checkpoint on TensorFlow and MindSpore, against torch |
| cost | Time of `mq.quantize` for a ResNet-50 against each framework's own capture, and its memory |
| growth | Time for 1,000 layers against 100, natively and in `mq.nn` |
| nets | Keras's MobileNetV2 and ResNet50, and a MindSpore residual net: trace, train a step, export |

Each runs in a process of its own. It needs transformers, scikit-learn, matplotlib, pillow and psutil, and
downloads the model from Hugging Face. Exits with 1 if a target is missed.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import multiquant as mq

FRAMEWORKS = ("torch", "tensorflow", "mindspore")
RUNS = {
    "accuracy": ("torch",),
    "bits": FRAMEWORKS,
    "cost": FRAMEWORKS,
    "growth": FRAMEWORKS,
    "nets": ("tensorflow", "mindspore"),
}
AGREEMENT_NOISE, SQNR_NOISE = 0.01, 0.5
OF_CAPTURE, OF_WEIGHTS, OF_LINEAR, FLOAT_ERROR = 3.0, 4.0, 1.5, 1e-4
BATCH = 8


def report(text, holds=True):
    print(f"{mq.backend():<11}{text}{'' if holds else '   MISSED'}", flush=True)
    return holds


def crops(count, seed):
    """Squares of random size and place from three photographs, as the model takes them: channels first."""
    from matplotlib import cbook
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos = [Image.fromarray(image) for image in load_sample_images().images]
    photos.append(Image.open(cbook.get_sample_data("grace_hopper.jpg")).convert("RGB"))
    rng, found = np.random.default_rng(seed), []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = rng.integers(min(photo.size) // 3, min(photo.size))
        left, top = (rng.integers(length - side + 1) for length in photo.size)
        found.append(np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side))))
    normalized = (np.stack(found) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)


def pretrained():
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def onnx_outputs(path, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if path.stem == "peer":  # without it, the peer's kernels saturate on CPUs that lack VNNI
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: x[at : at + BATCH]})[0] for at in range(0, len(x), BATCH)])


def quantize_with_onnxruntime(model, calibration, folder):
    """With our default formats: int8 weights by channel, and uint8 activations."""
    import torch
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = ({"x": calibration[at : at + BATCH]} for at in range(0, len(calibration), BATCH))

        def get_next(self):
            return next(self.batches, None)

    plain, prepared, result = (folder / f"{name}.onnx" for name in ("float", "prepared", "peer"))
    example = (torch.from_numpy(calibration[:1]),)
    torch.onnx.export(model, example, plain, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared, result, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    return result


def accuracy(folder, count):
    model, calibration, test = pretrained(), crops(max(count // 4, BATCH), seed=0), crops(count, seed=1)
    reference = mq.predict(model, test, batch_size=BATCH)["logits"]

    q = mq.calibrate(mq.quantize(model, example=calibration[:1]), calibration, batch_size=BATCH)
    for suffix in ("onnx", "tflite"):
        result = mq.export(q, folder / f"ours.{suffix}", check=test[:BATCH])
        report(f"{result} The mean is {result.mean_lsb:.2f} steps.", result.agrees)

    scores = {}
    for name, path in (("ours", folder / "ours.onnx"), ("peer", quantize_with_onnxruntime(model, calibration, folder))):
        logits = onnx_outputs(path, test)
        sqnr = 10 * np.log10(np.sum(reference**2) / np.sum((logits - reference) ** 2))
        scores[name] = np.mean(logits.argmax(1) == reference.argmax(1)), sqnr
    (agreement, sqnr), (peer_agreement, peer_sqnr) = scores["ours"], scores["peer"]
    return [
        report(
            f"top-1 agreement on {count} crops: {agreement:.1%}; quantize_static {peer_agreement:.1%}",
            agreement >= peer_agreement - AGREEMENT_NOISE,
        ),
        report(f"output SQNR: {sqnr:.2f} dB; quantize_static {peer_sqnr:.2f} dB", sqnr >= peer_sqnr - SQNR_NOISE),
    ]


def bits(folder, count):
    checkpoint, expected, x = folder / "resnet.safetensors", folder / "logits.npy", crops(2, seed=1)
    if mq.backend() == "torch":
        q = mq.calibrate(mq.quantize(pretrained(), example=x), crops(BATCH, seed=0))
        mq.save(q, checkpoint)
        np.save(expected, mq.predict(q, x)["logits"])
    equal = np.mean(mq.predict(mq.load(checkpoint), x)["logits"] == np.load(expected))
    return [report(f"checkpoint: {equal:.1%} of the logits have torch's bits", equal == 1)]


def residual_cell(depths):
    """ResNet's bottleneck design; (3, 4, 6, 3) makes ResNet-50."""
    from mindspore import nn

    def conv(inputs, outputs, size, stride=1):
        return [nn.Conv2d(inputs, outputs, size, stride), nn.BatchNorm2d(outputs)]

    class Block(nn.Cell):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.body = nn.SequentialCell(
                [
                    *conv(inputs, width, 1),
                    nn.ReLU(),
                    *conv(width, width, 3, stride),
                    nn.ReLU(),
                    *conv(width, 4 * width, 1),
                ]
            )
            self.skip = nn.SequentialCell(conv(inputs, 4 * width, 1, stride)) if inputs != 4 * width else nn.Identity()
            self.relu = nn.ReLU()

        def construct(self, x):
            return self.relu(self.body(x) + self.skip(x))

    cells, channels = [*conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, "same")], 64
    for stage, depth in enumerate(depths):
        for index in range(depth):
            cells.append(Block(channels, 64 << stage, 2 if stage and not index else 1))
            channels = 256 << stage
    return nn.SequentialCell([*cells, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dense(channels, 1000)])


def resnet_and_capture():
    """A ResNet-50, an example, and a function that captures a model by the framework's own means."""
    x = crops(1, seed=0)
    if mq.backend() == "torch":
        import torch

        return pretrained(), x, lambda model, x: torch.export.export(model, (torch.from_numpy(x),))
    if mq.backend() == "tensorflow":
        import keras
        import tensorflow as tf

        model = keras.applications.ResNet50(weights=None)
        return model, x.transpose(0, 2, 3, 1), lambda model, x: tf.function(model).get_concrete_function(tf.constant(x))
    import mindspore

    def to_mindir(model, x):
        mindspore.export(model, mindspore.Tensor(x), file_name="captured", file_format="MINDIR")

    return residual_cell((3, 4, 6, 3)), x, to_mindir


def seconds(function, clock=time.perf_counter):
    gc.collect()
    start = clock()
    function()
    return clock() - start


def added_memory(function):
    """The most that the process held during the call, beyond what it held before."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    function()
    done.set()
    watcher.join()
    return max(sizes) - sizes[0]


def cost(folder, count):
    os.chdir(folder)
    mq.quantize(stack(2), example=np.ones((1, 8), np.float32))  # loads the modules that it needs
    model, x, capture = resnet_and_capture()
    model(mq.tensor(x))  # and so does this, of the framework's
    added = added_memory(lambda: mq.quantize(model, example=x))
    weights = sum(value.nbytes for value in mq.state_dict(model).values())
    rounds = []
    for _ in range(3):
        fresh = resnet_and_capture()[0]  # MindSpore would reuse an earlier capture of the same model
        rounds.append((seconds(lambda m=fresh: mq.quantize(m, example=x)), seconds(lambda m=fresh: capture(m, x))))
    ours, theirs = np.median(rounds, axis=0)
    return [
        report(f"quantize {ours:.2f} s, own capture {theirs:.2f} s: {ours / theirs:.2f}x", ours <= OF_CAPTURE * theirs),
        report(f"adds {added / 1e6:.0f} MB: {added / weights:.2f}x the weights", added <= OF_WEIGHTS * weights),
    ]


def stack(depth):
    """Native dense layers, each with a ReLU."""
    if mq.backend() == "torch":
        from torch import nn

        return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.ReLU())))
    if mq.backend() == "tensorflow":
        import keras

        class Stack(keras.Model):  # subclassed, since Keras recurses over the layers of a Sequential to build it
            def __init__(self):
                super().__init__()
                self.dense = [keras.layers.Dense(8, activation="relu") for _ in range(depth)]
                for layer in self.dense:
                    layer.build((None, 8))
                self.built = True

            def call(self, x):
                for layer in self.dense:
                    x = layer(x)
                return x

        return Stack()
    from mindspore import nn

    return nn.SequentialCell([nn.Dense(8, 8, activation="relu") for _ in range(depth)])


def neutral_stack(depth):
    """With a constant and a concatenation at each layer, which placement has more to do for."""

    class Joined(mq.nn.Linear):
        def forward(self, x):
            return mq.ops.concat([super().forward(x), x[:, :4] * np.full(4, 0.5, np.float32)])

    return mq.nn.Sequential(*(Joined(8, 4) for _ in range(depth)))


def growth(folder, count):
    x, results = np.ones((1, 8), np.float32), []
    for name, make in (("native", stack), ("mq.nn", neutral_stack)):
        calls = (lambda m=m: mq.quantize(m, example=x) for m in map(make, (2, 100, 1000)))
        _, small, large = (seconds(call, time.process_time) for call in calls)
        text = f"{name}: 100 layers {small:.2f} s, 1,000 layers {large:.2f} s of CPU: {large / small:.1f}x"
        results.append(report(text, large <= 10 * OF_LINEAR * small))
    return results


def with_statistics(model, x):
    """Random weights give outputs that hardly depend on the input, until the BatchNorms have seen data."""
    if mq.backend() == "tensorflow":
        norms = [layer for layer in model.layers if hasattr(layer, "moving_mean")]
        momentum = norms[0].momentum
        for layer in norms:
            layer.momentum = 0.0
        model(x, training=True)
        for layer in norms:
            layer.momentum = momentum
        return model
    for _ in range(10):
        model.set_train(True)(mq.tensor(x))
    return model.set_train(False)


def nets(folder, count):
    x, results = crops(4, seed=0), []
    if mq.backend() == "tensorflow":
        import keras

        x = x.transpose(0, 2, 3, 1)
        makers = {name: getattr(keras.applications, name) for name in ("MobileNetV2", "ResNet50")}
    else:
        makers = {"residual net": lambda weights: residual_cell((1, 2, 1))}
    for name, make in makers.items():
        model = with_statistics(make(weights=None), x)
        expected = mq.to_numpy(model(mq.tensor(x)))
        error = np.abs(mq.predict(mq.trace(model, x), x) - expected).max() / np.abs(expected).max()
        results.append(report(f"{name}: traced to within {error:.1e} of the largest output", error <= FLOAT_ERROR))
        q = mq.quantize(model, example=x)
        before = mq.state_dict(q)
        (loss,) = mq.fit(q, (x, np.arange(len(x))), lr=1e-5, progress=False)["loss"]
        after, weights = mq.state_dict(q), [key for key, value in before.items() if value.ndim > 1]
        moved = np.mean([(before[key] != after[key]).any() for key in weights if key in mq.parameters(q)])
        results.append(report(f"{name}: a step with loss {loss:.2f} moved {moved:.0%} of the kernels", moved == 1))
        for suffix in ("onnx", "tflite"):
            result = mq.export(q, folder / f"net.{suffix}", check=x)
            report(f"{name}: {suffix} of {result.bytes:,} bytes, {result.max_lsb} steps from predict")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(RUNS)}; all by default")
    parser.add_argument("--crops", type=int, default=512, help="to test on; a quarter as many others calibrate")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(RUNS):
        parser.error(f"there is no part {unknown.pop()!r}")
    if args.worker:
        mq.seed(0)
        mq.tensor(0)  # so that the library sets its framework up
        return not all(globals()[args.parts[0]](args.worker, args.crops))
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts or RUNS:
            for backend in RUNS[part]:
                command = [sys.executable, __file__, part, "--crops", str(args.crops), "--worker", folder]
                failed |= subprocess.run(command, env=os.environ | {"MULTIQUANT_BACKEND": backend}).returncode != 0
    return failed


if __name__ == "__main__":
    sys.exit(int(main()))
