"""The reference net's test accuracy on Fashion-MNIST, in float and at 8 bits.

    MULTIQUANT_BACKEND=torch python benchmarks/accuracy.py [--data FOLDER] [--seed N]

Exits with 1 if the 8-bit net misses its target.
"""

import argparse
import sys
import time

import multiquant as mq
from multiquant import nn

TARGET = 0.915


def reference_net():
    layers, channels = [], 1
    for width, stride in ((16, 1), (32, 2), (32, 1), (64, 2)):
        layers += [nn.Conv2d(channels, width, 3, stride=stride, padding=1, bias=False), nn.BatchNorm(width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(7 * 7 * channels, 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="the folder with the IDX files")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-float", action="store_true", help="leave out the float run")
    args = parser.parse_args()
    train, test = mq.datasets.fashion_mnist(args.data)
    for name in ["8 bits"] if args.no_float else ["float", "8 bits"]:
        mq.seed(args.seed)
        model = reference_net() if name == "float" else mq.quantize(reference_net(), example=train[0][:1])
        start = time.perf_counter()
        mq.fit(model, train, epochs=3, batch_size=128, lr=2e-3)
        seconds = time.perf_counter() - start
        accuracy = mq.evaluate(model, test)["accuracy"]
        print(f"{mq.backend():11}{name:8}{accuracy:.2%}  (trained in {seconds:.0f} s)", flush=True)
    return 0 if accuracy >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
