"""Small native models that are the same on torch and MindSpore, and the few calls in which those two differ."""

import importlib

import numpy as np
from helpers import random

import multiquant as mq
from multiquant.nn import state

X = random(6, 3, 8, 8)
# So fine that a quantized model's values can be compared with the float model's.
FINE = mq.Config(weights="int16/channel", activations="int16")


def framework():
    mq.tensor(0)
    return importlib.import_module(mq.backend())


def is_torch():
    return mq.backend() == "torch"


def module(forward, **children):
    nn = framework().nn
    made = type("Net", (nn.Module if is_torch() else nn.Cell,), {"forward" if is_torch() else "construct": forward})()
    for name, child in children.items():
        setattr(made, name, child)
    return made


def conv(inputs, outputs):
    nn = framework().nn
    if is_torch():
        return nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Conv2d(inputs, outputs, 3, pad_mode="pad", padding=1, has_bias=True)


def dense(inputs, outputs):
    return (framework().nn.Linear if is_torch() else framework().nn.Dense)(inputs, outputs)


def residual_net():
    """A stem, a residual block that calls its ReLU twice, and a head."""
    nn = framework().nn

    def block(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + x)

    def forward(self, x):
        return self.fc(self.flatten(self.pool(self.block(self.stem(x)))))

    stem = [conv(3, 4), nn.BatchNorm2d(4), nn.ReLU()]
    net = module(
        forward,
        stem=nn.Sequential(*stem) if is_torch() else nn.SequentialCell(stem),
        block=module(
            block, conv1=conv(4, 4), bn1=nn.BatchNorm2d(4), conv2=conv(4, 4), bn2=nn.BatchNorm2d(4), relu=nn.ReLU()
        ),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=dense(4, 3),
    )
    for seed, (name, variable) in enumerate(state.variables(net).items()):
        if variable.ndim:
            values = 0.3 * random(*variable.shape, seed=seed)
            is_scale = variable.ndim == 1 and name.endswith(("weight", "gamma", "var", "variance"))
            state.write(variable, 1 + np.abs(values) if is_scale else values)
    return net


def part(model, path):
    for name in path.split("."):
        model = state.modules(model)[name]
    return model


def set_mode(model, training):
    return model.train(training) if is_torch() else model.set_train(training)


def input_gradient(function, x):
    """The gradient of a scalar function."""
    x = mq.tensor(x)
    if is_torch():
        function(x.requires_grad_()).backward()
        return mq.to_numpy(x.grad)
    return mq.to_numpy(framework().grad(function)(x))
