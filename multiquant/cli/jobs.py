"""What the commands run in each backend's process."""

import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import nn
from .._base import Error, rng
from ..backend_api import selection
from ..conformance.model_check.source import Source
from .demo_data import load_data
from .processes import MARK

_TARGET = "tflite-micro"
# The demo's files, with their targets and runtimes. LiteRT stands in where TFLite Micro has no package.
_FILES = (
    ("onnx", "onnxruntime", "onnx_runtime"),
    ("tflite", _TARGET, "micro"),
    ("tflite", "litert", "litert"),
    ("c", "c", "host_c"),
)


def describe() -> Iterator[Any]:
    runtime = selection.runtime()
    yield {"version": runtime.version(), "devices": runtime.devices()}


def conformance(pattern: str, eager_only: bool) -> Iterator[Any]:
    from ..conformance.worker import results

    return results(pattern, eager_only)


def record_model(source: dict[str, Any], folder: str) -> Iterator[Any]:
    from ..conformance.model_check import worker

    return worker.record(Source(**source), Path(folder))


def replay_model(source: dict[str, Any], folder: str, **options: bool) -> Iterator[Any]:
    from ..conformance.model_check import worker

    return worker.replay(Source(**source), Path(folder), **options)


def _demo_net(shape: tuple[int, ...], classes: int) -> Any:
    if len(shape) == 1:
        return nn.Sequential(nn.Linear(shape[0], 64), nn.BatchNorm(64), nn.ReLU(), nn.Linear(64, classes))
    height, width, channels = shape
    layers = [nn.Conv2d(channels, 16, 3, padding="same", bias=False), nn.BatchNorm(16), nn.ReLU()]
    channels = 16
    while channels == 16 or max(height, width) > 8:
        layers += [nn.Conv2d(channels, 32, 3, stride=2, padding="same", bias=False), nn.BatchNorm(32), nn.ReLU()]
        height, width, channels = -(-height // 2), -(-width // 2), 32
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(height * width * channels, classes))


def train(data: str | None, epochs: int, path: str, relay: str | None, relay_until: int) -> Iterator[Any]:
    """Train one model from start to end, and then take the model at `relay` on to its next hand-over."""
    from ..inference.predict import predict
    from ..train.fit import fit
    from ..workflow.quantize import quantize
    from ..workflow.save_load import save

    (x, y), (x_test, y_test) = load_data(data)
    config = _config(_TARGET)
    for checkpoint, until in [(None, epochs)] + [(relay, relay_until)] * (relay is not None):
        rng.seed(0)
        start = time.perf_counter()
        model = quantize(_demo_net(x.shape[1:], int(max(y.max(), y_test.max())) + 1), config, example=x[:1])

        def is_done(history: dict[str, list[float]], until: int = until) -> bool:
            return len(history["loss"]) >= until

        fit(
            model,
            (x, y),
            epochs=epochs,
            batch_size=64,
            lr=5e-3,
            callback=is_done,
            checkpoint=checkpoint,
            progress=False,
        )
        if checkpoint is None:
            save(model, path)
        yield {"seconds": time.perf_counter() - start, "classes": predict(model, x_test).argmax(-1).tolist()}


def classify(data: str | None, paths: list[str]) -> Iterator[Any]:
    from ..inference.predict import predict
    from ..workflow.save_load import load

    _, (x_test, _) = load_data(data)
    for path in paths:
        yield np.argmax(predict(load(path), x_test), -1).tolist()


def ship(data: str | None, path: str, out: str) -> Iterator[Any]:
    """Write those files whose runtimes are installed. For another runtime, the ranges are measured again."""
    from ..inference.predict import predict
    from ..ptq.calibrate import calibrate
    from ..reports.compare import compare
    from ..targets.runtimes import RUNTIMES
    from ..workflow.export import export
    from ..workflow.quantize import quantize
    from ..workflow.save_load import load, save

    model, ((x, _), (x_test, y_test)), page = load(path), load_data(data), None
    save(model, f"{out}/demo.safetensors")
    reports = dict[str, Any]()
    for suffix, target, runtime in _FILES:
        if suffix not in reports and RUNTIMES[runtime].is_installed and (suffix == "c" or selection.has_extra(suffix)):
            q = model if target == _TARGET else calibrate(quantize(model, _config(target), example=x[:1]), x[:512])
            report = dataclasses.asdict(export(q, f"{out}/demo.{suffix}", check=x_test))
            reports[suffix] = report | {"accuracy": float((predict(q, x_test).argmax(-1) == y_test).mean())}
    if selection.has_extra("report"):
        compare(None, model, x_test[:256]).save(page := f"{out}/demo.html")
    yield {"exports": list(reports.values()), "page": page}


def _config(target: str) -> Any:
    from ..config.config import Config

    return Config("int7/channel", target=target)  # 8 bits can overflow on x86 CPUs without VNNI


if __name__ == "__main__":
    jobs = (describe, conformance, record_model, replay_model, train, classify, ship)
    job = {job.__name__: job for job in jobs}[sys.argv[1]]
    try:
        for result in job(**json.loads(sys.argv[2])):
            print(MARK + json.dumps(result), file=sys.__stdout__, flush=True)  # a script may replace sys.stdout
    except Error as error:
        sys.exit(str(error))
