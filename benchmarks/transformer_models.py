"""Pretrained transformers with the default config and no training: accuracy, exactness and speed.

    python benchmarks/transformer_models.py integers DATA FOLDER [MODEL ...]     as integer programs
    python benchmarks/transformer_models.py onnxruntime DATA FOLDER [MODEL ...]  beside quantize_dynamic and float
    python benchmarks/transformer_models.py refined DATA FOLDER [MODEL ...]      the same, after refine
    python benchmarks/transformer_models.py litert DATA FOLDER [MODEL ...]

The models are minilm, distilbert and vit. DATA has imagenet/NNN.jpg, and text/ with sst2-dev.tsv, stsb-dev.csv and
stsb-test.csv. FOLDER gets the files. It needs torch and transformers, and exits with 1 if a figure misses its mark.
"""

import argparse
import csv
import dataclasses
import functools
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from calibration import photographs
from reference import on, show

import multiquant as mq

BACKENDS = ("numpy", "tensorflow", "mindspore")


@dataclasses.dataclass
class Task:
    """`reduce` takes the first output and its batch, and gives embeddings or class scores."""

    model: object
    calibration: list
    test: list
    reduce: Callable = lambda y, batch: y
    has_classes: bool = True

    def results(self, run):
        return np.concatenate([self.reduce(run(batch), batch) for batch in self.test])

    def nearness(self, found, expected):
        """For each sample: whether the prediction is float's, or else the cosine to float's embedding."""
        return found.argmax(1) == expected.argmax(1) if self.has_classes else np.sum(found * expected, 1)


def tokenized(name, texts, size):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [dict(tokenizer(texts[i : i + size], padding=True, return_tensors="np")) for i in range(0, len(texts), size)]


def mean_pooled(y, batch):
    total = (y * batch["attention_mask"][..., None]).sum(1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def minilm(data):
    import transformers

    def sentences(name):
        with (data / "text" / name).open(encoding="utf-8", newline="") as file:
            return [row[0] for row in csv.reader(file)]

    name = "sentence-transformers/all-MiniLM-L6-v2"
    batches = (
        tokenized(name, sentences("stsb-dev.csv")[::11][:128], 32),
        tokenized(name, sentences("stsb-test.csv")[::3], 8),
    )
    return Task(transformers.AutoModel.from_pretrained(name), *batches, mean_pooled, has_classes=False)


def distilbert(data):
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = [line.split("\t")[0] for line in (data / "text/sst2-dev.tsv").read_text("utf-8").splitlines()[1:]]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return Task(model, tokenized(name, texts[:128], 32), tokenized(name, texts[436:], 8))


def vit(data):
    import transformers

    images = photographs(data)[0] * 2 - 1
    is_calibration = np.isin(range(len(images)), np.linspace(0, len(images) - 1, 128).round())
    batches = (
        [{"pixel_values": x} for x in np.array_split(part, len(part) // 4)]
        for part in (images[is_calibration], images[~is_calibration])
    )
    return Task(transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), *batches)


MODELS = {task.__name__: task for task in (minilm, distilbert, vit)}
# The least share of float's predictions, or mean cosine to its embeddings: after calibrate, and after refine.
MARKS = {"minilm": (0.985, 0.99), "distilbert": (0, 0.98), "vit": (0, 0.97)}


def first_output(model):
    return lambda batch: next(iter(mq.predict(model, batch).values()))


def sqnr(expected, found):
    return 10 * np.log10(np.sum(np.float64(expected) ** 2) / np.sum((found - expected) ** 2.0))


def described(task, found, expected):
    near = task.nearness(found, expected)
    figure = f"{np.sum(~near)} of {len(near)} changed" if task.has_classes else f"cosine {near.mean():.4f}"
    return f"{figure}, {sqnr(expected, found):.1f} dB"


def medians(functions, seconds=12.0):
    """Of each function's time. They take turns, so that all see the same machine."""
    times, end = [[] for _ in functions], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 5:
        for function, own in zip(functions, times, strict=True):
            time.sleep(0.1)  # the last one's threads may still be spinning
            function()
            turn = time.perf_counter() + 0.3
            while (start := time.perf_counter()) < turn:
                function()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def predicted(path, batch):
    return first_output(mq.load(path))(batch)


def integers(name, data, folder):
    from multiquant.inference.predict import evaluating, native
    from multiquant.simulate.graph_model import simulate

    task = MODELS[name](data)
    expected, q = task.results(first_output(task.model)), mq.quantize(task.model, example=task.calibration[0])
    lines = []
    for prepare, mark in zip((mq.calibrate, mq.refine), MARKS[name], strict=True):
        step = 2 if (name, prepare) == ("vit", mq.refine) else 1  # half of the images halve its long run
        found = task.results(first_output(prepare(q, task.calibration[::step])))
        text = f"{name}, {prepare.__name__}: {described(task, found, expected)}"
        lines.append((text, task.nearness(found, expected).mean() >= mark))
    with evaluating(q):
        inputs = native(q, tuple(task.test[0].values()))
        exact, simulated = medians([lambda: q(*inputs), lambda: simulate(q, inputs)])
    lines.append(
        (f"{name}: eval mode takes {exact / simulated:.2f} times the float simulation's time", exact <= 2 * simulated)
    )
    mq.save(q, path := folder / f"{name}.safetensors")
    batch = {key: x[:2] for key, x in task.test[0].items()}
    ours = next(iter(mq.convert(q)(batch).values()))
    same = [
        np.array_equal(y, ours) for y in (first_output(q)(batch), *(on(x, predicted, path, batch) for x in BACKENDS))
    ]
    return [*lines, (f"{name}: {sum(same)} of 4 backends give the integer program's bits", all(same))]


def float_onnx(task, path):
    """torch's own export, with a free batch and length."""
    import torch

    class ByPosition(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = task.model

        def forward(self, *inputs):
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    example = task.calibration[0]
    axes = {key: dict(enumerate(["batch", "length"][: 1 + (x.ndim == 2)])) for key, x in example.items()}
    options = {"input_names": list(example), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(ByPosition().eval(), tuple(map(torch.tensor, example.values())), path, **options)


def timed_batches(task):
    """One sample, and for text, 8 of 128 tokens too."""
    first = task.test[0]
    if "input_ids" not in first:
        return {"1 image": {key: x[:1] for key, x in first.items()}}
    long = {key: np.resize(x[0, : first["attention_mask"][0].sum()], (8, 128)) for key, x in first.items()}
    return {"1 x 16 tokens": {key: x[:1, :16].copy() for key, x in long.items()}, "8 x 128 tokens": long}


def run_on(session, batch):
    """torch's exporter leaves out an input that the model ignores."""
    return session.run(None, {x.name: batch[x.name] for x in session.get_inputs()})[0]


def onnxruntime(name, data, folder, prepare=mq.calibrate):
    from onnxruntime import InferenceSession
    from onnxruntime.quantization import quantize_dynamic

    task, paths = MODELS[name](data), [folder / f"{name}.{kind}.onnx" for kind in ("ours", "dynamic", "float")]
    q = mq.quantize(task.model, mq.Config(target="onnxruntime"), example=task.calibration[0])
    mq.export(prepare(q, task.calibration), paths[0], check=task.test[:2])
    float_onnx(task, paths[2])
    quantize_dynamic(paths[2], paths[1], per_channel=True, op_types_to_quantize=["MatMul", "Gemm", "Gather"])
    sessions = [InferenceSession(path) for path in paths]
    ours, theirs, expected = (task.results(functools.partial(run_on, session)) for session in sessions)
    gaps = np.float64(task.nearness(ours, expected)) - task.nearness(theirs, expected)
    text = f"{name}: ours {described(task, ours, expected)}; quantize_dynamic {described(task, theirs, expected)}"
    lines = [(text, gaps.mean() >= -2 * gaps.std() / len(gaps) ** 0.5)]
    for label, batch in timed_batches(task).items():
        own, peer, plain = medians([functools.partial(run_on, session, batch) for session in sessions])
        text = f"{name}, {label}: {own / peer:.2f} times quantize_dynamic's time, {plain / own:.2f} times float's speed"
        lines.append((text, plain >= 2 * own if name == "vit" else own <= peer))
    return lines


def refined(name, data, folder):
    return onnxruntime(name, data, folder, mq.refine)


def litert(name, data, folder):
    from ai_edge_litert.interpreter import Interpreter

    task, path = MODELS[name](data), folder / f"{name}.tflite"
    q = mq.calibrate(mq.quantize(task.model, mq.Config(target="litert"), example=task.calibration[0]), task.calibration)
    report, run = mq.export(q, path, check=task.test[:2]), Interpreter(str(path)).get_signature_runner()
    key = report.outputs[0].name
    found = task.results(lambda batch: run(**{x.name: batch[x.name].astype(x.dtype) for x in report.inputs})[key])
    expected = task.results(first_output(task.model))
    text = f"{name}: {described(task, found, expected)}, at {report.speedup:.2f} times float's speed"
    return [(text, task.nearness(found, expected).mean() >= min(MARKS[name][1], 0.98))]


def quietly(run, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", mq.AccuracyWarning)
        return run(*arguments)


def main():
    runs = {run.__name__: run for run in (integers, onnxruntime, refined, litert)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    return show(
        line for name in args.models for line in on("torch", quietly, runs[args.run], name, args.data, args.folder)
    )


if __name__ == "__main__":
    sys.exit(main())
