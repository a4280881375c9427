"""A contender's process: `python -m contenders MEASURE JOB DATA`. It answers with lines of JSON."""

import contextlib
import ctypes
import dataclasses
import gc
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np

from .jobs import Job


class Finished(Exception):
    pass


def accuracy(job, train, data, answer):
    predictors = train(job, data["x"], data["y"], lambda: None)
    parts = np.array_split(np.array(data["x_test"]), 40)
    hits = {
        name: np.concatenate([f(part) for part in parts]).argmax(1) == data["y_test"] for name, f in predictors.items()
    }
    answer({name: 100 * found.mean() for name, found in hits.items()})


def speed(job, train, data, answer):
    """For each number on standard input, take that many steps, and answer with their seconds."""
    stamps, wanted = [], 0

    def tick():
        nonlocal stamps, wanted
        stamps.append(time.perf_counter())
        if len(stamps) > wanted:
            answer(np.diff(stamps).tolist())
            if not (line := sys.stdin.readline()):
                raise Finished
            stamps, wanted = [time.perf_counter()], int(line)

    with contextlib.suppress(Finished):
        train(dataclasses.replace(job, epochs=1000), data["x"], data["y"], tick)


def _mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _mebibytes("VmRSS")


def peak(job, train, data, answer):
    """The most resident memory in training, beyond what is there after training on tiny batches."""
    train(dataclasses.replace(job, batch_size=4, epochs=1), data["x"][:12], data["y"][:12], lambda: None)
    highs, before = [], _resident()

    def tick():
        highs.append(_mebibytes("VmHWM"))
        if len(highs) == 3:  # the first steps compile, and start ranges
            _resident()
            Path("/proc/self/clear_refs").write_text("5")
        if len(highs) == 6:
            raise Finished

    with contextlib.suppress(Finished):
        train(dataclasses.replace(job, epochs=6), data["x"], data["y"], tick)
    answer(highs[-1] - before)


def growth(job, train, data, answer):
    """Resident memory after 200 steps, and after 2,000 more."""
    steps, found = 0, []

    def tick():
        nonlocal steps
        steps += 1
        if steps in (200, 2200):
            found.append(_resident())
        if steps == 2200:
            raise Finished

    with contextlib.suppress(Finished):
        train(dataclasses.replace(job, epochs=2200), data["x"], data["y"], tick)
    answer(found)


def main(measure, fields, folder):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that no library's banner is taken for an answer
    job = Job(**json.loads(fields))
    data = {name: np.load(Path(folder, f"{name}.npy"), "r") for name in ("x", "y", "x_test", "y_test")}
    data |= {name: np.array(data[name][: job.images]) for name in ("x", "y")}
    module = importlib.import_module(".ours" if job.library == "multiquant" else f".on_{job.framework}", __package__)
    measures = {function.__name__: function for function in (accuracy, speed, peak, growth)}
    measures[measure](job, module.train, data, lambda value: print(json.dumps(value), file=answers, flush=True))


main(*sys.argv[1:])
