"""The native models and the data of the unfinished runs in tests/frozen. They must be built as they were then."""

import numpy as np

import multiquant as mq

EPOCHS = 3
CONFIGS = {
    "leaky": mq.Config(overrides={"act": {"activations": "int8"}}),
    "sequence": mq.Config("int4/channel", "uint4", overrides={"norm": {"activations": "uint8"}}),
}


def data():
    x = np.random.default_rng(0).normal(size=(16, 2, 3)).astype(np.float32)
    return x, (x.sum((1, 2)) > 0).astype(np.int64)


def leaky(self, x):
    """Has an integer form. Its product is numbered after those that version 0.1.0 made for the leaky ReLUs."""
    h = self.act(self.first(x))
    h = self.leaky_relu(self.second(h), 0.25) * self.leaky_relu(h, 1.5)
    return self.head(self.gelu(h)[:, -1])


def sequence(self, x):
    h = self.recur(self.leaky_relu(self.second(self.act(self.first(x))), 0.25))
    return self.head(self.norm(self.gelu(h))[:, -1])


def on_torch():
    from torch import nn

    functions = {"leaky_relu": lambda self, x, slope: nn.functional.leaky_relu(x, slope)}
    functions["recur"] = lambda self, x: self.gru(x)[0]
    layers = {"first": nn.Linear(3, 4), "act": nn.LeakyReLU(0.1), "second": nn.Linear(4, 4), "gelu": nn.GELU("tanh")}
    more = {"gru": nn.GRU(4, 4, batch_first=True), "norm": nn.LayerNorm(4)}
    return nn.Module, "forward", functions, layers | {"head": nn.Linear(4, 2)}, more


def on_tensorflow():
    import keras
    from keras import layers as nn

    functions = {"leaky_relu": lambda self, x, slope: keras.ops.leaky_relu(x, slope)}
    functions["recur"] = lambda self, x: self.gru(x)
    gelu = nn.Activation(lambda x: keras.ops.gelu(x, approximate=True))
    layers = {"first": nn.Dense(4), "act": nn.LeakyReLU(0.1), "second": nn.Dense(4), "gelu": gelu}
    more = {"gru": nn.GRU(4, return_sequences=True), "norm": nn.LayerNormalization()}
    return keras.Model, "call", functions, layers | {"head": nn.Dense(2)}, more


def on_mindspore():
    """Version 0.1.0 could not trace MindSpore's GRU layer, so this steps a cell."""
    from mindspore import nn, ops

    def recur(self, x):
        first = self.gru(x[:, 0], ops.zeros_like(x[:, 0]))
        return ops.stack([first, self.gru(x[:, 1], first)], 1)

    functions = {"leaky_relu": lambda self, x, slope: ops.leaky_relu(x, slope), "recur": recur}
    layers = {"first": nn.Dense(3, 4), "act": nn.LeakyReLU(0.1), "second": nn.Dense(4, 4), "gelu": nn.GELU(True)}
    more = {"gru": nn.GRUCell(4, 4), "norm": nn.LayerNorm((4,))}
    return nn.Cell, "construct", functions, layers | {"head": nn.Dense(4, 2)}, more


def native(name):
    mq.tensor(0)  # loads the framework quietly
    base, method, functions, layers, more = globals()[f"on_{mq.backend()}"]()
    made = type("Net", (base,), functions | {method: globals()[name]})()
    for key, layer in (layers | more if name == "sequence" else layers).items():
        setattr(made, key, layer)
    return made


def quantized(name):
    return mq.quantize(native(name), CONFIGS[name], example=data()[0])


def fit(q, path, **options):
    return mq.fit(q, data(), epochs=EPOCHS, batch_size=8, lr=1e-2, seed=0, checkpoint=path, **options)
