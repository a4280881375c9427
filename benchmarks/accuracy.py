"""The reference net's test accuracy on Fashion-MNIST.

    python benchmarks/accuracy.py trained [BACKEND ...]   8 bits, trained from the start
    python benchmarks/accuracy.py calibrated [BACKEND]    float, and then 8 bits by calibration alone
    python benchmarks/accuracy.py relay                   one epoch on each framework, against torch alone

Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile

from reference import FRAMEWORKS, RECIPE, on, reference_net, show

import multiquant as mq

LEAST_ACCURACY, MOST_CALIBRATION_LOSS, MOST_RELAY_GAP = 91.5, 0.3, 0.5


def percent(model, test):
    return 100 * mq.evaluate(model, test)["accuracy"]


def train(args, checkpoint=None):
    """The whole recipe or, with a checkpoint, its next epoch."""
    data, test = mq.datasets.fashion_mnist(args.data)
    mq.seed(args.seed)
    model = mq.quantize(reference_net(), example=data[0][:1])
    mq.fit(model, data, **RECIPE, checkpoint=checkpoint, callback=lambda history: checkpoint is not None)
    return percent(model, test)


def calibrate(args):
    data, test = mq.datasets.fashion_mnist(args.data)
    mq.seed(args.seed)
    model = reference_net()
    mq.fit(model, data, **RECIPE)
    return percent(model, test), percent(mq.calibrate(mq.quantize(model, example=data[0][:1]), data[0][:512]), test)


def trained(args):
    for backend in args.backends or FRAMEWORKS:
        accuracy = on(backend, train, args)
        yield f"{backend}: {accuracy:.2f}% at 8 bits", accuracy >= LEAST_ACCURACY


def calibrated(args):
    for backend in args.backends or FRAMEWORKS[:1]:
        before, after = on(backend, calibrate, args)
        yield f"{backend}: {before:.2f}% in float, {after:.2f}% calibrated", before - after <= MOST_CALIBRATION_LOSS


def relay(args):
    unbroken = on("torch", train, args)
    with tempfile.TemporaryDirectory() as folder:
        legs = [on(backend, train, args, f"{folder}/run") for backend in FRAMEWORKS]
    yield f"{legs[-1]:.2f}% by relay, {unbroken:.2f}% on torch alone", abs(legs[-1] - unbroken) <= MOST_RELAY_GAP


def main():
    runs = {run.__name__: run for run in (trained, calibrated, relay)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("backends", nargs="*")
    parser.add_argument("--data", help="the folder with the IDX files")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    return show(runs[args.run](args))


if __name__ == "__main__":
    sys.exit(main())
