"""Exported C code on emulated Cortex-M cores: instructions, flash and RAM.

    python benchmarks/c_code.py cmsis DATA FOLDER [MODEL ...]   the MLPerf Tiny models, against CMSIS-NN's figures
    python benchmarks/c_code.py widths DATA FOLDER              the keyword model at 8, 4, 2 and 1 bits, with a chart

DATA is as for calibration.py. It needs the Arm tools of docs/c.md. Exits with 1 if a target is missed.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
from calibration import TINY, case, tiny_case
from reference import on, show

import multiquant as mq

sys.path.append(str(Path(__file__).parents[1] / "examples/cortex_m"))
import emulator

# CMSIS-NN at commit 99f736a6 with its default options, built by GCC 12.2 at the better of -O2 and -O3, and counted
# in QEMU 7.2 as emulator.py counts. The counts repeat exactly. "flash" is its code on the M4 and its constants, and
# "live" is the peak of live tensors with nothing in place.
CMSIS = {
    "kws": {"M0+": 28_991_462, "M4": 7_694_032, "M55": 1_781_314, "flash": 21_400 + 30_012, "live": 16_000},
    "resnet8": {"M0+": 97_548_291, "M4": 29_858_125, "M55": 4_805_308, "flash": 18_368 + 82_452, "live": 49_152},
    "vww": {"M0+": 86_865_133, "M4": 24_091_942, "M55": 6_423_149, "flash": 22_664 + 243_752, "live": 55_296},
    "anomaly": {"M0+": 1_758_724, "M4": 579_219, "M55": 146_807, "flash": 4_560 + 271_648, "live": None},
}
MOST_INSTRUCTIONS, MOST_ARENA, MOST_AT_4_BITS = {"M0+": 0.85, "M4": 0.85, "M55": 1.0}, 0.85, 1.3
WIDTHS = {8: "int8/channel", 4: "int4/channel", 2: "int2/channel/full/learned", 1: "binary/channel"}


def on_core(q, report, x, core):
    result = emulator.run(report, [emulator.as_codes(report.inputs[0], x)], core)
    (port,), (codes,) = report.outputs, result.outputs
    if not np.array_equal((codes.astype(np.float32) - port.zero_point) * np.float32(port.scale), mq.predict(q, x)):
        raise SystemExit(f"{report.path} is not identical to mq.predict on the {core}.")
    return result


def weight_bytes(q):
    return sum(row["bytes"] for row in mq.summary(q).rows)


def cmsis(name, data, folder):
    model, calibration, x, _ = case(name, data)
    dense = [row["name"] for row in mq.summary(mq.quantize(model, example=x[:1])).rows if row["op"] == "linear"]

    def exported(bits):  # as the baseline has them: dense layers with one scale, and convolutions by channel
        config = mq.Config(f"int{bits}/channel", overrides={x: {"weights": f"int{bits}"} for x in dense}, target="c")
        with warnings.catch_warnings(action="ignore", category=mq.AccuracyWarning):
            q = mq.calibrate(mq.quantize(model, config, example=x[:1]), calibration)
            return q, mq.export(q, folder / f"{name}{bits}.c", check=x)

    (q, report), theirs = exported(8), CMSIS[name]
    lines = [(f"{name}: {report.identical:.2%} identical over {report.samples} samples here", report.identical == 1)]
    results = {core: on_core(q, report, x[:8], core) for core in emulator.CORES}
    for core, result in results.items():
        ratio = result.instructions / theirs[core]
        lines.append((f"{name} on the {core}: {result.instructions:,}, {ratio:.3f}", ratio <= MOST_INSTRUCTIONS[core]))
    flash, arena, live = results["M4"].flash, report.arena_bytes, theirs["live"]
    lines.append((f"{name}: flash {flash:,} / {theirs['flash']:,}", flash < theirs["flash"]))
    lines.append((f"{name}: arena {arena:,} / {live or 'no target'}", not live or arena <= MOST_ARENA * live))
    narrow, report = exported(4)
    result, share = on_core(narrow, report, x[:8], "M4"), weight_bytes(narrow) / weight_bytes(q)
    ratio = result.instructions / results["M4"].instructions
    text = f"weights {share:.3f} of 8 bits', flash {result.flash:,}, instructions on the M4 {ratio:.3f} of 8 bits'"
    return [*lines, (f"{name} at 4 bits: {text}", ratio <= MOST_AT_4_BITS and round(share, 2) <= 0.5)]


def widths(data, folder):
    """Half of the samples calibrate, refine or train, and the others test."""
    model, x, y = tiny_case("kws", data)
    rows, x_test, y_test = [], x[1::2], y[1::2].ravel()
    for bits, spec in WIDTHS.items():
        mq.seed(0)
        with warnings.catch_warnings(action="ignore", category=mq.AccuracyWarning):
            q = mq.quantize(model, mq.Config(spec, target="c"), example=x[:1])
            q = mq.refine(q, x[::2], progress=False) if bits == 4 else mq.calibrate(q, x[::2])
            if bits < 4:
                train(q, model, x[::2])
            report = mq.export(q, folder / f"kws_at_{bits}.c", check=x_test)
        result, accuracy = on_core(q, report, x_test[:8], "M4"), np.mean(mq.predict(q, x_test).argmax(1) == y_test)
        rows.append((bits, 100 * accuracy, result.flash, report.arena_bytes, result.instructions))
    draw(rows, folder / "c_widths.png")
    lines = [f"float: {np.mean(mq.predict(model, x_test).argmax(1) == y_test):.1%}"]
    lines += ["{} bits: {:.1f}%, flash {:,}, arena {:,}, {:,} instructions on the M4".format(*row) for row in rows]
    return [(line, True) for line in lines]


def train(q, model, x, copies=16):
    """There are few samples, so it learns the float model's scores for copies that are shifted in time and blended."""
    g = np.random.default_rng(0)
    x = np.concatenate([np.roll(x, shift, 1) for shift in range(-copies // 2, copies // 2)])
    x = np.float32(x + g.uniform(0, 0.25, (len(x), 1, 1, 1)) * (g.permutation(x) - x))

    def loss(scores, wanted):
        return -mq.ops.mean(mq.ops.sum(wanted * mq.ops.log(scores + 0.01), 1))

    mq.fit(q, (x, mq.predict(model, x)), epochs=4, batch_size=32, lr=0.003, loss=loss, progress=False)


def draw(rows, path):
    import matplotlib.pyplot as plt

    bits, *columns = zip(*rows, strict=True)
    titles = {"Accuracy, %": 1, "Flash, kB": 1e3, "RAM, kB": 1e3, "Million instructions": 1e6}
    figure, axes = plt.subplots(1, len(titles), figsize=(10, 2.6), layout="constrained")
    for plot, (title, unit), values in zip(axes, titles.items(), columns, strict=True):
        plot.bar_label(plot.bar(list(map(str, bits)), np.divide(values, unit)), fmt="%.1f")
        plot.set(title=title, xlabel="Bits of a weight", yticks=[], ylim=(0, 1.15 * max(values) / unit))
        plot.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=["cmsis", "widths"])
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.run == "widths":
        return show(on("tensorflow", widths, args.data, args.folder))
    return show(line for name in args.models or TINY for line in on("tensorflow", cmsis, name, args.data, args.folder))


if __name__ == "__main__":
    sys.exit(main())
