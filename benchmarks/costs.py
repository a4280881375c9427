"""How the cost of each workflow call grows, for a model with 10 times the layers or 10 times the weights.

    python benchmarks/costs.py                  50 and 500 residual blocks; 5 and 50 million weights
    python benchmarks/costs.py --shrink 1       up to 1,000 blocks and 100 million weights
    python benchmarks/costs.py --native         with the framework's own layers, which the importer has to follow

It runs on the backend that MULTIQUANT_BACKEND names, and prints CPU seconds. A linear cost has a ratio near 10.
The deepest net loses its accuracy, so there `calibrate` also looks for the cause, which takes several times as long.
"""

import argparse
import gc
import importlib
import math
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import multiquant as mq
from multiquant import nn, ops

BLOCKS, WEIGHTS = 1000, 100_000_000
NARROW, FEW_BLOCKS, SAMPLES = 16, 4, 8


def native_dense(width):
    if mq.backend() != "tensorflow":
        layers = importlib.import_module(f"{mq.backend()}.nn")
        return layers.Linear(width, width) if mq.backend() == "torch" else layers.Dense(width, width)
    layer = importlib.import_module("keras").layers.Dense(width)
    layer.build((None, width))
    return layer


class Block(nn.Module):
    def __init__(self, width, native):
        super().__init__()
        self.fc = native_dense(width) if native else nn.Linear(width, width)

    def forward(self, x):
        return x + ops.tanh(self.fc(x))


def calls(blocks, width, native, folder):
    """Each call's name and a function that makes it. They have to run in this order."""
    net = nn.Sequential(*(Block(width, native) for _ in range(blocks)))
    x, made = np.random.default_rng(0).normal(size=(SAMPLES, width)).astype(np.float32), {}
    return {
        "trace": lambda: mq.trace(net, x[:1]),
        "quantize": lambda: made.update(q=mq.quantize(net, example=x[:1])),
        "calibrate": lambda: mq.calibrate(made["q"], x),
        "first predict": lambda: mq.predict(made["q"], x[:1]),
        "next predict": lambda: mq.predict(made["q"], x[:1]),
        "convert": lambda: mq.convert(made["q"]),
        "save": lambda: mq.save(made["q"], folder / "net.safetensors"),
        "load": lambda: mq.load(folder / "net.safetensors"),
        "export .onnx": lambda: mq.export(made["q"], folder / "net.onnx", check=x),
        "export .tflite": lambda: mq.export(made["q"], folder / "net.tflite", check=x),
    }


def seconds(blocks, width, native):
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, call in calls(blocks, width, native, Path(folder)).items():
            gc.collect()
            start = time.process_time()
            call()
            found[name] = time.process_time() - start
    return found


def report(title, small, large):
    print(f"\n{title}\n{'':16}{'1x':>9}{'10x':>9}{'ratio':>8}")
    for name in small:
        print(f"{name:16}{small[name]:9.3f}{large[name]:9.3f}{large[name] / small[name]:8.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shrink", type=int, default=2, help="divide the full sizes by this")
    parser.add_argument("--native", action="store_true", help="use the framework's own dense layers")
    parser.add_argument("--only", choices=("layers", "weights"), help="measure only one kind of growth")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # of accuracy, which random weights do not have
    seconds(2, 256, args.native)  # imports and compiles
    blocks, weights = BLOCKS // args.shrink // 10, WEIGHTS // args.shrink // 10
    if args.only != "weights":
        results = [seconds(count, NARROW, args.native) for count in (blocks, 10 * blocks)]
        report(f"{mq.backend()}: {blocks:,} and {10 * blocks:,} residual blocks", *results)
    if args.only != "layers":
        widths = [math.isqrt(count // FEW_BLOCKS) for count in (weights, 10 * weights)]
        results = [seconds(FEW_BLOCKS, width, args.native) for width in widths]
        report(f"{mq.backend()}: {weights:,} and {10 * weights:,} weights", *results)


if __name__ == "__main__":
    main()
