"""The 8-bit reference net, trained for one epoch on each framework by way of a checkpoint, against torch alone.

Exits with 1 if their accuracies on Fashion-MNIST are too far apart.
"""

import argparse
import sys
import tempfile

from reference import FRAMEWORKS, RECIPE, on, reference_net, show

import multiquant as mq

MOST_GAP = 0.5


def train(folder, checkpoint=None):
    """The whole recipe or, with a checkpoint, its next epoch."""
    data, test = mq.datasets.fashion_mnist(folder)
    mq.seed(0)
    model = mq.quantize(reference_net(), example=data[0][:1])
    mq.fit(model, data, **RECIPE, checkpoint=checkpoint, callback=lambda history: checkpoint is not None)
    return 100 * mq.evaluate(model, test)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder with the IDX files")
    data = parser.parse_args().data
    unbroken = on("torch", train, data)
    with tempfile.TemporaryDirectory() as folder:
        relayed = [on(backend, train, data, f"{folder}/run") for backend in FRAMEWORKS][-1]
    return show([(f"{relayed:.2f}% by relay, {unbroken:.2f}% on torch alone", abs(relayed - unbroken) <= MOST_GAP)])


if __name__ == "__main__":
    sys.exit(main())
