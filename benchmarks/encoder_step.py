"""A quantized training step of a 4-layer encoder, against the framework's own float step.

    python benchmarks/encoder_step.py [FRAMEWORK ...]

The encoder has 256 features, 4 heads and 1,024 hidden units, and takes 32 padded sequences of 64 tokens. Both sides
train the framework's own layers with Adam, with and without dropout. Exits with 1 if a ratio is above 1.3.
"""

import statistics
import sys
import time
import warnings

import numpy as np
from reference import FRAMEWORKS, on, show

import multiquant as mq

LAYERS, FEATURES, HEADS, HIDDEN, BATCH, LENGTH, WORDS = 4, 256, 4, 1024, 32, 64, 1000
STEPS, WARMING, ROUNDS, MOST, LR = 5, 2, 4, 1.3, 1e-4


def on_torch(dropout):
    import torch
    from torch import nn

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(WORDS, FEATURES), nn.Linear(FEATURES, 2)
            layer = nn.TransformerEncoderLayer(FEATURES, HEADS, HIDDEN, dropout, "gelu", batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)

        def forward(self, ids):
            return self.head(self.encoder(self.words(ids), src_key_padding_mask=ids == 0)[:, 0])

    model = Encoder()
    optimizer = torch.optim.Adam(model.parameters(), LR, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()

    return model, step


def on_tensorflow(dropout):
    import keras
    from keras import layers

    ids = keras.Input((None,), dtype="int64")
    x, mask = layers.Embedding(WORDS, FEATURES)(ids), keras.ops.not_equal(ids, 0)[:, None]
    for _ in range(LAYERS):
        y = layers.MultiHeadAttention(HEADS, FEATURES // HEADS, dropout=dropout)(x, x, attention_mask=mask)
        x = layers.LayerNormalization()(x + layers.Dropout(dropout)(y))
        y = layers.Dense(FEATURES)(layers.Dropout(dropout)(layers.Dense(HIDDEN, activation="gelu")(x)))
        x = layers.LayerNormalization()(x + layers.Dropout(dropout)(y))
    model = keras.Model(ids, layers.Dense(2)(x[:, 0]))
    model.compile(keras.optimizers.Adam(LR), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model, model.train_on_batch


def on_mindspore(dropout):
    import mindspore as ms
    from mindspore import nn

    class Encoder(nn.Cell):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(WORDS, FEATURES), nn.Dense(FEATURES, 2)
            layer = nn.TransformerEncoderLayer(FEATURES, HEADS, HIDDEN, dropout, "gelu", batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, LAYERS)

        def construct(self, ids):
            return self.head(self.encoder(self.words(ids), src_key_padding_mask=ids == 0)[:, 0])

    model = Encoder().set_train()
    optimizer = nn.Adam(model.trainable_params(), LR)
    gradients = ms.value_and_grad(lambda x, y: ms.ops.cross_entropy(model(x), y), None, optimizer.parameters)

    def step(x, y):
        loss, found = gradients(ms.Tensor(x), ms.Tensor(y, ms.int32))
        optimizer(found)
        float(loss)

    return model, step


def measure(dropout):
    """The median seconds of a native step, and of ours. They take turns."""
    mq.tensor(0)  # so that the library sets the framework up
    random = np.random.default_rng(0)
    x = random.integers(1, WORDS, (BATCH, LENGTH)) * (np.arange(LENGTH) < random.integers(32, LENGTH + 1, (BATCH, 1)))
    y, (model, step) = random.integers(2, size=BATCH), globals()[f"on_{mq.backend()}"](dropout)
    with warnings.catch_warnings(action="ignore"):
        q = mq.quantize(model, example=x[:1])
    native, ours, ticks = [], [], []

    def tick(progress):
        ticks.append(time.perf_counter())
        return 1.0

    for _ in range(ROUNDS):
        for _ in range(WARMING + STEPS + 1):
            tick(0)
            step(x, y)
        native += np.diff(ticks[-STEPS - 1 :]).tolist()
        mq.fit(q, [(x, y)] * (WARMING + STEPS + 1), lr=LR, schedule=tick, progress=False)
        ours += np.diff(ticks[-STEPS - 1 :]).tolist()
    return statistics.median(native), statistics.median(ours)


def lines(frameworks):
    for framework in frameworks:
        for dropout in (0.0, 0.1):
            native, ours = on(framework, measure, dropout)
            text = f"{framework}, dropout {dropout}: {1000 * ours:.0f} ms for {1000 * native:.0f}, {ours / native:.2f}"
            yield text, ours <= MOST * native


if __name__ == "__main__":
    sys.exit(show(lines(sys.argv[1:] or FRAMEWORKS)))
