"""A native transformer block, which earlier releases quantized like any other nodes. It must be built as it was then.

With such a release's code, `python tests/frozen_encoder.py FOLDER` writes its unfinished run for the selected backend.
"""

import shutil
import sys
import tempfile

import numpy as np
from native_layers import dense, framework, subclassed

import multiquant as mq


def data():
    x = np.random.default_rng(0).normal(size=(8, 3, 4)).astype(np.float32)
    return x, (x.sum((1, 2)) > 0).astype(np.int64)


def quantized():
    f, is_keras = framework(), mq.backend() == "tensorflow"
    if is_keras:  # it numbers the attention's inner layers through the whole process
        f.utils.clear_session(free_memory=False)
    attention = f.layers.MultiHeadAttention(2, 2) if is_keras else f.nn.MultiheadAttention(4, 2, batch_first=True)
    norm = f.layers.LayerNormalization() if is_keras else f.nn.LayerNorm((4,))

    def forward(self, x):
        attended = self.attention(x, x) if is_keras else self.attention(x, x, x)[0]
        return self.head(self.norm(x + attended)[:, 0])

    return mq.quantize(subclassed(forward, attention=attention, norm=norm, head=dense(4, 2)), example=data()[0])


def fit(q, path, **options):
    return mq.fit(q, data(), epochs=2, batch_size=8, lr=1e-2, seed=0, checkpoint=path, **options)


if __name__ == "__main__":
    mq.seed(0)
    stem, q = f"{sys.argv[1]}/{mq.backend()}", quantized()
    fit(q, f"{stem}.safetensors", callback=lambda history: True)
    outputs = mq.predict(q, data()[0])
    with tempfile.TemporaryDirectory() as scratch:
        losses = fit(q, shutil.copy(f"{stem}.safetensors", scratch))["loss"]
    np.savez(f"{stem}.npz", outputs=outputs, losses=losses)
