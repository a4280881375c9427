"""How far other people's architectures get: quantize, a training step, convert, and each target.

    python benchmarks/census.py run FOLDER [NAME ...]   builds each model that FOLDER lacks, or the named ones
    python benchmarks/census.py table FOLDER            runs the checkpoints on each backend, and prints the table
    python benchmarks/census.py arena FOLDER            the arena on TFLite Micro, beside the TFLite converter's

The weights are random. It needs transformers, the extras of all targets, and a C compiler. Exits with 1 if a model
stops before ONNX Runtime and LiteRT, or if a file or a backend gives other results.
"""

import argparse
import importlib
import json
import re
import sys
import warnings
from pathlib import Path

import numpy as np
from reference import on, show

import multiquant as mq

FRAMEWORKS = ("tensorflow", "torch", "mindspore")
# For each target: its column, and the ending of its file.
TARGETS = {
    "onnxruntime": ("ONNX Runtime", "onnx"),
    "litert": ("LiteRT", "tflite"),
    "openvino": ("OpenVINO", "onnx"),
    "tflite-micro": ("Micro", "tflite"),
    "ethos-u": ("Ethos-U", "tflite"),
    "c": ("C", "c"),
}
# The targets on which some ops round otherwise than eval mode does. A deep net can magnify that.
ROUND_OTHERWISE = ("onnxruntime", "litert", "openvino")
EXACT, NEAR, WRONG = "exact", "near", "WRONG"


def models():
    mq.tensor(0)  # so that the library sets the framework up
    return importlib.import_module(f"census_models.on_{mq.backend()}")


def built(name):
    """The float model, and samples to calibrate on and to judge by."""
    entry = models().MODELS[name]
    mq.seed(0)
    calibration, model = entry.samples(64, 0), entry.build()
    if mq.backend() == "torch":
        model.eval()
    return models().with_statistics(model, calibration), calibration, entry.samples(8, 1)


def calibrated(model, x, target=None):
    return mq.calibrate(mq.quantize(model, mq.Config(target=target), example=x[:1]), x)


def sqnr(expected, actual):
    """In dB, of what differs between the samples. An output that ignores its input gets no credit."""
    return float(10 * np.log10(np.var(np.float64(expected), 0).mean() / np.mean((actual - expected) ** 2.0)))


def trains(q, x):
    """Whether one step towards zero has a finite loss, and moves parameters to finite values."""
    before, wanted = {name: mq.to_numpy(item).copy() for name, item in mq.parameters(q).items()}, mq.predict(q, x) * 0
    (loss,) = mq.fit(q, (x, wanted), loss=mq.ops.mse, optimizer="sgd", lr=1e-3, progress=False)["loss"]
    after = {name: mq.to_numpy(item) for name, item in mq.parameters(q).items()}
    has_moved = any(not np.array_equal(after[name], value) for name, value in before.items())
    return bool(np.isfinite(loss) and has_moved and all(np.isfinite(value).all() for value in after.values()))


def lacking(error):
    """The ops that a refusal names."""
    names = sorted(set(re.findall(r"(?:needs the op|is an?) (\w+)", str(error))))
    return f"lacks {', '.join(names) or 'support'}|{error}"


def on_target(traced, calibration, x, target, path):
    try:
        report = mq.export(calibrated(traced, calibration, target), path, check=x[:2])
    except mq.Error as error:
        return lacking(error)
    if not report.samples or (target not in ROUND_OTHERWISE and report.identical < 1):
        return f"{WRONG}|{report}"
    return EXACT if report.identical == 1 else NEAR if report.agrees else f"{report.max_lsb} steps off|{report}"


def stem_of(folder, name):
    return str(Path(folder, re.sub(r"\W+", "_", name)))


def survey(name, folder, targets=tuple(TARGETS)):
    """One model's row. It leaves the quantized model and its results in `folder`, for the other backends."""
    (model, calibration, x), entry, stem = built(name), models().MODELS[name], stem_of(folder, name)
    row = {"name": name, "source": entry.source, "has_attention": entry.has_attention}
    with warnings.catch_warnings(action="ignore"):
        traced = mq.trace(model, x[:1])
        q = calibrated(traced, calibration)
        found = mq.predict(q, x)
        row["sqnr"] = sqnr(mq.predict(model, x), found)
        try:
            row["convert"] = EXACT if np.array_equal(mq.convert(q)(x), found) else WRONG
            mq.save(q, f"{stem}.safetensors")
            np.savez(f"{stem}.npz", x=x, y=found)
        except mq.Error as error:
            row["convert"] = lacking(error)
        row["trains"] = trains(q, calibration[:4])
        for target in targets:
            path = Path(folder, f"{mq.backend()}.{TARGETS[target][1]}")
            row[target] = on_target(traced, calibration, x, target, path)
    return row


def survey_all(folder, names):
    for name in models().MODELS:
        path = Path(f"{stem_of(folder, name)}.json")
        if name in names or not (names or path.exists()):
            path.write_text(json.dumps(row := survey(name, folder)))
            print({key: value[:300] if isinstance(value, str) else value for key, value in row.items()}, flush=True)


def agrees_here(stems):
    """Whether eval mode on this backend gives the integer program's results, which the model's own backend saved."""
    saved = {stem: np.load(f"{stem}.npz") for stem in stems}
    return {s: np.array_equal(mq.predict(mq.load(f"{s}.safetensors"), z["x"]), z["y"]) for s, z in saved.items()}


def is_met(row):
    cells = [row[key] for key in ("convert", *TARGETS) if key in row]
    reaches = row["convert"] == EXACT and not any(row[key].startswith("lacks") for key in ("onnxruntime", "litert"))
    return row["trains"] and reaches and not any(x.startswith(WRONG) for x in cells)


def table(folder):
    rows = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    stems = [stem_of(folder, row["name"]) for row in rows if row["convert"] == EXACT]
    backends = [on(backend, agrees_here, stems) for backend in ("numpy", *FRAMEWORKS)]
    columns = ["Model", "From", "SQNR, dB", "Trains", "Integers", *(column for column, _ in TARGETS.values())]
    yield f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", True
    for row in sorted(rows, key=lambda row: (row["has_attention"], row["source"].lower(), row["name"].lower())):
        if not all(found.get(stem_of(folder, row["name"]), True) for found in backends):
            row["convert"] = WRONG
        reached = [row[key].partition("|")[0] for key in ("convert", *TARGETS)]
        cells = [row["name"], row["source"], f"{row['sqnr']:.0f}", "yes" if row["trains"] else "NO", *reached]
        yield f"| {' | '.join(cells)} |", is_met(row)


def arenas(folder):
    from contenders import converters
    from targets import arena_of, quietly

    lines = []
    for name in ("U-Net, bilinear", "U-Net, transposed", "ESPCN super-resolution"):
        model, calibration, x = built(name)
        quietly(converters.tflite_file, model, calibration, theirs := folder / "converter.tflite")
        report = mq.export(calibrated(model, calibration, "tflite-micro"), folder / "net.tflite", check=x, io="int8")
        text = f"arena {report.arena_bytes:,} / {arena_of(theirs):,}, file {report.bytes:,} / {theirs.stat().st_size:,}"
        lines.append((f"{name}, ours / the converter's: {text}", report.arena_bytes <= arena_of(theirs)))
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=["run", "table", "arena"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.run == "arena":
        return show(on("tensorflow", arenas, args.folder))
    if args.run == "table":
        return show(table(args.folder))
    for backend in FRAMEWORKS:
        on(backend, survey_all, args.folder, args.names)
    return 0


if __name__ == "__main__":
    sys.exit(main())
