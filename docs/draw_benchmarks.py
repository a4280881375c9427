"""Draws the chart in benchmarks.md from the figures that `make bench` leaves.

python docs/draw_benchmarks.py build/bench/speed.json docs/benchmarks.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

FRAMEWORKS = {"torch": "torch", "tensorflow": "TensorFlow", "mindspore": "MindSpore"}
NETS = {"reference": "Reference net", "depthwise": "Depthwise net", "mlp": "Small MLP"}
LIBRARIES = {"multiquant": "multiquant", "torch.ao": "torch.ao", "brevitas": "Brevitas", "tfmot": "TFMOT"}
OURS, PEER = "#1f6fb4", "#a0a0a0"


def draw(rows):
    rows = [row for row in rows if row["library"] != "native"]
    frameworks = [name for name in FRAMEWORKS if any(row["framework"] == name for row in rows)]
    nets = [name for name in NETS if any(row["net"] == name for row in rows)]
    heights = [sum((row["framework"], row["net"]) == (name, nets[0]) for row in rows) for name in frameworks]
    figure = Figure((2 + 3 * len(nets), 1.2 + 0.36 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(frameworks), len(nets), sharex="col", sharey="row", squeeze=False, height_ratios=heights)
    for framework, line in zip(frameworks, grid, strict=True):
        for net, axes in zip(nets, line, strict=True):
            own = [row for row in rows if (row["framework"], row["net"]) == (framework, net)]
            for place, row in enumerate(own):
                low, ratio, high = row["quartiles"]
                axes.barh(-place, ratio, color=OURS if row["library"] == "multiquant" else PEER)
                axes.plot([low, high], [-place] * 2, color="black", linewidth=1)
                axes.annotate(f"{ratio:.2f}", (max(high, 1), -place), (4, 0), textcoords="offset points", va="center")
            names = [
                f"{LIBRARIES[row['library']]}, {row['setting']}{' bits' * row['setting'].isdigit()}" for row in own
            ]
            axes.set_yticks([-place for place in range(len(own))], names)
            axes.axvline(1, color="black", linestyle=":", linewidth=1)
            axes.margins(x=0.2)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_title(NETS[net] if framework == frameworks[0] else "")
        line[0].set_ylabel(FRAMEWORKS[framework], fontweight="bold")
    figure.align_ylabels()
    figure.supxlabel(
        "Time for a training step / the native float step: median and quartiles. Shorter is better.", size=10
    )
    return figure


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], dpi=100)
