"""A native model whose head is tied to its embedding, each of which had its own quantizer in earlier releases.

With such a release's code, `python tests/frozen_tied.py FOLDER` writes its checkpoint for the selected backend.
"""

import sys

import numpy as np
from native_layers import dense, framework, subclassed

import multiquant as mq

CONFIG = mq.Config("int8/channel", "float")


def tokens(vocabulary=12, count=6):
    return np.random.default_rng(0).integers(vocabulary, size=(count, 5))


def tied(vocabulary=12, width=8):
    def forward(self, x):
        return self.head(self.mix(self.embed(x)))

    embed, head = framework().nn.Embedding(vocabulary, width), dense(width, vocabulary)
    head.weight = embed.weight if mq.backend() == "torch" else embed.embedding_table
    return subclassed(forward, embed=embed, mix=dense(width, width), head=head)


if __name__ == "__main__":
    stem, q = f"{sys.argv[1]}/{mq.backend()}", mq.quantize_layers(tied(), CONFIG)
    mq.save(q, f"{stem}.safetensors")
    mq.save(q, f"{stem}-packed.safetensors", packed=True)
    np.save(f"{stem}.npy", mq.predict(q, tokens()))
