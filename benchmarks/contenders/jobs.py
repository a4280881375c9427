"""The nets and the recipe, as plain data that every contender builds from."""

import dataclasses
import math

import numpy as np

LR = 2e-3
CALIBRATION_IMAGES = 512
FLOAT_FORMATS = ("fp8e4m3", "mxfp4", "mxfp4+8")  # the last has mxfp8 in the first and the last layer


def _conv(inputs, outputs, size=3, stride=1, groups=1):
    """A convolution without bias, BatchNorm and ReLU."""
    return "conv", inputs, outputs, size, stride, groups


def _separable(inputs, outputs, stride):
    return _conv(inputs, inputs, 3, stride, inputs), _conv(inputs, outputs, 1)


NETS = {
    "reference": (
        _conv(1, 16),
        _conv(16, 32, stride=2),
        _conv(32, 32),
        _conv(32, 64, stride=2),
        ("flatten",),
        ("head", 3136, 10),
    ),
    "depthwise": (
        _conv(1, 16, stride=2),
        *_separable(16, 32, 1),
        *_separable(32, 64, 2),
        *_separable(64, 64, 1),
        *_separable(64, 128, 2),
        ("pool",),
        ("head", 128, 10),
    ),
    "mlp": (("flatten",), ("dense", 784, 128), ("dense", 128, 64), ("head", 64, 10)),
    **{
        f"{depth} blocks": (_conv(1, 32, stride=2), *[_conv(32, 32)] * (depth - 1), ("pool",), ("head", 32, 10))
        for depth in (2, 20)
    },
}


@dataclasses.dataclass(frozen=True)
class Job:
    framework: str
    library: str  # "native", "multiquant" or a peer
    setting: str = "float"  # or a number of bits, or a name that the library's module knows
    net: str = "reference"
    batch_size: int = 128
    epochs: int = 3
    images: int = 60_000
    seed: int = 0

    @property
    def layers(self):
        return NETS[self.net]

    def batches(self, x, y):
        """Shuffled images and labels for each step, with the cosine schedule's rate."""
        generator, starts = np.random.default_rng(self.seed), range(0, len(x), self.batch_size)
        for epoch in range(self.epochs):
            order = generator.permutation(len(x))
            for step, start in enumerate(starts):
                rows, progress = order[start : start + self.batch_size], (epoch + step / len(starts)) / self.epochs
                yield x[rows], y[rows], LR * (1 + math.cos(math.pi * progress)) / 2
