"""The reference net, and what the benchmarks on it share."""

import argparse
import concurrent.futures
import multiprocessing
import os
import statistics
import timeit
from pathlib import Path

from contenders.jobs import LR, NETS
from contenders.ours import build, config_for

import multiquant as mq

FRAMEWORKS = ["torch", "tensorflow", "mindspore"]
RECIPE = {"epochs": 3, "batch_size": 128, "lr": LR}


def reference_net():
    return build(NETS["reference"])


def on(backend, function, *arguments):
    os.environ["MULTIQUANT_BACKEND"] = backend
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _train(path, bits, options, data):
    (x, y), _ = mq.datasets.fashion_mnist(data)
    mq.seed(0)
    net = reference_net()
    model = mq.quantize(net, config_for(net, bits, options), example=x[:1])
    mq.fit(model, (x, y), **RECIPE | {"epochs": 1}, progress=False)
    mq.save(model, path)


def checkpoint(folder, backend, bits, options="", data=None):
    """The path of the net after one epoch on `backend`. It is trained unless `folder` has it already."""
    path = Path(folder, f"{backend}-{bits}{options.replace('/', '-')}.safetensors")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        on(backend, _train, path, bits, options, data)
    return path


def medians(calls, rounds):
    """Each call's median time. They take turns, after one round that is not counted."""
    times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def show(results):
    """Print (line, whether it meets its target) pairs, and return the exit status."""
    missed = False
    for line, met in results:
        print(line + ("" if met else "  MISSED"), flush=True)
        missed |= not met
    return int(missed)


def main(about, *runs):
    by_name = {run.__name__: run for run in runs}
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=by_name)
    parser.add_argument("folder")
    parser.add_argument("--data", help="the folder with the IDX files")
    args = parser.parse_args()
    Path(args.folder).mkdir(parents=True, exist_ok=True)
    return show(by_name[args.run](args))
