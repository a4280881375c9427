"""Draws the picture in quantizers.md from the library's own values and gradients.

python docs/draw_quantizers.py docs/quantizers.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import multiquant as mq
from multiquant import nn, ops

QUANTIZERS = [
    ("int3/fixed(-1,1)", "activations"),
    ("uint2/fixed(-0.5,1)", "activations"),
    ("int3/fixed(-1.5,1.5)/pow2/stochastic", "activations"),
    ("int2/learned", "weights"),
    ("binary", "weights"),
    ("ternary", "weights"),
    ("dorefa2", "weights"),
    ("dorefa2", "activations"),
    ("fp8e5m2/fixed(-1.5,1.5)", "activations"),
    ("fp4e2m1/fixed(-1.5,1.5)", "activations"),
    ("nf4/fixed(-1.5,1.5)", "weights"),
    ("mxfp4", "activations"),
]


def beside(other, quantizer):
    """Puts each value in a block of two."""
    return lambda x: quantizer(ops.concat([x[:, None], x[:, None] * 0 + other], 1))[:, 0]


def draw(axes, spec, role):
    x = np.linspace(-2, 2, 1601, dtype=np.float32)
    quantizer = nn.Quantizer(spec, role=role)
    if is_in_blocks := spec.startswith("mx"):
        quantizer = beside(1.0, quantizer)
    _, (slope,) = mq.value_and_grad(lambda x: ops.sum(quantizer(x)))(x)
    axes.plot(x, x, color="0.8", linewidth=0.8)
    axes.plot(x, mq.to_numpy(slope), ".", markersize=5, color="#f4b66a", label="gradient dy/dx")
    axes.plot(x, mq.to_numpy(quantizer(mq.tensor(x))), ".", markersize=1.5, color="#1f4e9c", label="value y")
    if "learned" in spec:
        step = mq.tensor(np.full_like(x, quantizer.scale))
        _, (slope,) = mq.value_and_grad(lambda s: ops.sum(mq.quant.fake_quant(x, s, 0, -1, 1, axis=0)))(step)
        axes.plot(x, mq.to_numpy(slope), ".", markersize=1, color="#2a9d6f", label="gradient dy/dscale")
    axes.set_title(f"{spec}\nfor {role}" + ", in a block with 1" * is_in_blocks, fontsize=10)
    axes.set(xlim=(-2, 2), ylim=(-1.7, 1.7), xticks=range(-2, 3), yticks=(-1, 0, 1))


mq.seed(0)
figure = Figure(figsize=(12, 9.4), layout="constrained")
grid = figure.subplots(3, 4, sharex=True, sharey=True)
for axes, (spec, role) in zip(grid.flat, QUANTIZERS, strict=True):
    draw(axes, spec, role)
for axes in grid[-1]:
    axes.set_xlabel("x")
figure.legend(
    *grid[0, 3].get_legend_handles_labels(), loc="outside lower center", ncols=3, markerscale=5, frameon=False
)
figure.savefig(sys.argv[1], dpi=90)
