"""multiquant, through `mq.fit` with its defaults."""

import math

import multiquant as mq
from multiquant import nn

from .jobs import CALIBRATION_IMAGES, FLOAT_FORMATS, LR

# The weights and activations of the settings that are no number of bits.
_SPECS = {
    "binary": ("binary/channel", "uint8"),
    "ternary": ("ternary/channel", "uint8"),
    "dorefa": ("dorefa2", "dorefa2"),
}


def build(layers):
    made = []
    for kind, *sizes in layers:
        if kind == "conv":
            inputs, outputs, size, stride, groups = sizes
            conv = nn.Conv2d(inputs, outputs, size, stride=stride, padding=size // 2, groups=groups, bias=False)
            made += [conv, nn.BatchNorm(outputs), nn.ReLU()]
        elif kind in ("dense", "head"):
            made += [nn.Linear(*sizes)] + [nn.ReLU()] * (kind == "dense")
        else:
            made.append(nn.Flatten() if kind == "flatten" else nn.GlobalAvgPool())
    return nn.Sequential(*made)


def config_for(net, setting, options=""):
    """Below 8 bits, the first and the last layer's weights stay at 8."""
    weights, activations = _SPECS.get(setting, (f"int{setting}/channel", f"uint{setting}"))
    weighted = [str(index) for index, layer in enumerate(net) if isinstance(layer, (nn.Conv2d, nn.Linear))]
    if setting == "mxfp4+8":
        ends = {name: {"weights": "mxfp8"} for name in (weighted[0], weighted[-1])}
        return mq.Config("mxfp4", "mxfp4", overrides=ends | {f"{weighted[-1]}.narrow": {"activations": "mxfp8"}})
    if setting in FLOAT_FORMATS:  # in every layer
        return mq.Config(setting, setting)
    ends = {name: {"weights": f"int8/channel{options}"} for name in (weighted[0], weighted[-1])}
    return mq.Config(weights + options, activations + options, overrides=ends)


def calibrated(net, bits, x):
    return mq.calibrate(mq.quantize(net, config_for(net, bits), example=x[:1]), x[:CALIBRATION_IMAGES])


def train(job, x, y, tick):
    def cosine(progress):
        tick()
        return (1 + math.cos(math.pi * progress)) / 2

    mq.seed(job.seed)
    model = build(job.layers)
    if job.setting != "float":
        model = mq.quantize(model, config_for(model, job.setting), example=x[:1])
    mq.fit(model, (x, y), epochs=job.epochs, batch_size=job.batch_size, lr=LR, schedule=cosine, progress=False)
    models = {job.setting: model}
    if job.setting == "float":
        models |= {f"calibrated {bits}": calibrated(model, bits, x) for bits in (8, 4)}
    return {name: lambda images, model=model: mq.predict(model, images) for name, model in models.items()}
