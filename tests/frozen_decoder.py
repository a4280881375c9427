"""A native model of layers that earlier releases traced as many nodes each. It must be built as it was then.

With such a release's code, `python tests/frozen_decoder.py FOLDER` writes its unfinished run for the selected backend.
"""

import shutil
import sys
import tempfile

import numpy as np
from native_layers import framework, subclassed

import multiquant as mq


def data():
    x = np.random.default_rng(0).normal(size=(8, 2, 2, 2)).astype(np.float32)
    return x, (x.sum((1, 2, 3)) > 0).astype(np.int64)


def layers(eps):
    f = framework()
    if mq.backend() == "tensorflow":
        up, norm = f.layers.Conv2DTranspose(4, 2, 2), f.layers.GroupNormalization(2, epsilon=eps)
        slopes = f.layers.PReLU(f.initializers.Constant(0.2), shared_axes=[1, 2])
        return up, norm, slopes, f.layers.ELU(), f.layers.Dense(2)
    if mq.backend() == "torch":
        return f.nn.ConvTranspose2d(2, 4, 2, 2), f.nn.GroupNorm(2, 4, eps), f.nn.PReLU(4), f.nn.ELU(), f.nn.Linear(4, 2)
    up = f.nn.Conv2dTranspose(2, 4, 2, 2)
    return up, f.nn.GroupNorm(2, 4, eps), f.nn.PReLU(4), f.nn.ELU(), f.nn.Dense(4, 2)


def quantized(eps=1e-3):
    def forward(self, x):
        return self.head(self.elu(self.slopes(self.norm(self.up(x))))[:, 1, 2])

    members = dict(zip(("up", "norm", "slopes", "elu", "head"), layers(eps), strict=True))
    return mq.quantize(subclassed(forward, **members), example=data()[0])


def fit(q, path, **options):
    return mq.fit(q, data(), epochs=2, batch_size=8, lr=1e-2, seed=0, checkpoint=path, **options)


if __name__ == "__main__":
    mq.seed(0)
    stem, q = f"{sys.argv[1]}/{mq.backend()}", quantized()
    fit(q, f"{stem}.safetensors", callback=lambda history: True)
    outputs = mq.predict(q, data()[0])
    with tempfile.TemporaryDirectory() as scratch:
        losses = fit(q, shutil.copy(f"{stem}.safetensors", scratch))["loss"]
    np.savez(f"{stem}.npz", outputs=outputs, losses=losses, nodes=[row["name"] for row in mq.summary(q).rows])
