"""A small quantized transformer: trained on one framework, trained further on another, and exported.

It learns whether word 1 comes before word 2 in a padded sequence. MULTIQUANT_BACKEND chooses the first framework.
The second is the argument, or by default another one that is installed:

    MULTIQUANT_BACKEND=torch python examples/transformer.py tensorflow
"""

import importlib.util
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import multiquant as mq
from multiquant import nn

WORDS, LENGTH, WIDTH = 12, 8, 32


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Parameter(np.random.default_rng(0).normal(size=(LENGTH, WIDTH)))
        self.before_attention, self.attention = nn.RMSNorm(WIDTH), nn.MultiheadAttention(WIDTH, 4)
        self.dense = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2))

    def forward(self, tokens, mask):
        x = self.words(tokens) + self.places[: tokens.shape[1]]
        x = x + self.attention(self.before_attention(x), mask=mask)
        x = x + self.dense(x)
        return self.head(x[:, 0])


def sequences(count, seed):
    generator = np.random.default_rng(seed)
    mask = np.arange(LENGTH) < generator.integers(4, LENGTH + 1, (count, 1))
    tokens = generator.integers(3, WORDS, (count, LENGTH)) * mask
    places = np.argsort(generator.random((count, LENGTH)) + ~mask)[:, :2]
    np.put_along_axis(tokens, places, [[1, 2]], 1)
    return {"tokens": tokens, "mask": mask}, (places[:, 0] < places[:, 1]).astype(np.int64)


def report(model, stage):
    print(f"{mq.backend()}, {stage}: accuracy {mq.evaluate(model, sequences(1000, 2))['accuracy']:.3f}", flush=True)


def first_part(folder):
    mq.seed(0)
    inputs, labels = sequences(6400, 0)
    q = mq.quantize(Transformer(), mq.Config(target="tflite-micro"), example=inputs)
    mq.fit(q, (inputs, labels), epochs=3, batch_size=128, lr=1e-2, progress=False)
    report(q, "trained")
    mq.save(q, folder / "transformer.safetensors")


def second_part(folder):
    q = mq.load(folder / "transformer.safetensors")
    report(q, "loaded")
    mq.fit(q, sequences(6400, 1), batch_size=128, lr=1e-3, progress=False)
    report(q, "trained further")
    print(mq.export(q, folder / "transformer.tflite", check=sequences(100, 3)[0]))


if __name__ == "__main__":
    installed = [name for name in ("torch", "tensorflow", "mindspore") if importlib.util.find_spec(name)]
    others = sys.argv[1:] or [name for name in installed if name != mq.backend()] or [mq.backend()]
    with tempfile.TemporaryDirectory() as name:
        first_part(Path(name))
        os.environ["MULTIQUANT_BACKEND"] = others[0]  # a process has one backend
        process = multiprocessing.get_context("spawn").Process(target=second_part, args=(Path(name),))
        process.start()
        process.join()
    sys.exit(process.exitcode)
