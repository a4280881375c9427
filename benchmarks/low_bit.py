"""Low-bit weights without training: `mq.refine` and `mq.search` on pretrained models.

    python benchmarks/low_bit.py peers DATA FOLDER [MODEL ...]      against Brevitas's GPTQ and Qronos, on one core
    python benchmarks/low_bit.py programs DATA FOLDER [MODEL ...]   the accuracy of whole integer programs
    python benchmarks/low_bit.py backends DATA FOLDER [MODEL ...]   one checkpoint, refined on each backend
    python benchmarks/low_bit.py search DATA FOLDER [MODEL ...]     against one width for all layers

DATA is as for calibration.py. FOLDER keeps the float models and the peers' results, which take over an hour, so that a
later run need not make them again. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from arena import HERE, python_for
from calibration import BATCH, TINY, case, quality, scores
from reference import on, show

import multiquant as mq

RESNETS, BACKENDS = ("resnet18", "resnet50"), ("torch", "tensorflow", "mindspore", "numpy")
LEAD_DB, OF_GPTQ_TIME, SPREAD_DB, OF_REFINE_TIME = 0.5, 0.5, 0.3, 5
# By model and bits, the most top-1 accuracy to lose and the least agreement.
LIMITS = {("resnet18", 4): (0.015, 0.91), ("resnet50", 4): (0.015, 0.91), ("resnet18", 3): (0.06, 0)}
# Both sides allocate large tensors all the time, and glibc would return each to the system.
TIMED = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4294967296:glibc.malloc.hugetlb=1",
}


def decibels(expected, found):
    return 10 * np.log10(np.sum(np.square(expected, dtype=float)) / np.sum(np.square(found - expected, dtype=float)))


def timed(function, *args, **kwargs):
    """The result and the CPU time."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=mq.AccuracyWarning):
        return function(*args, **kwargs), time.process_time() - start


def prepare(name, data, folder):
    """Write the float model, its samples and its outputs, and for a ResNet what the peer needs too."""
    model, calibration, test, labels = case(name, data)
    mq.save(mq.trace(model, calibration[:1]), folder / f"{name}.safetensors")
    arrays = {"calibration": calibration, "test": test, "expected": scores(model, test)}
    if name in RESNETS:
        import torch
        from contenders.resnets import folded_state

        torch.save(folded_state(name, model), folder / f"{name}.pt")
        for key in ("calibration", "test"):
            np.save(folder / f"{key}.npy", arrays[key])
    np.savez(folder / f"{name}-samples.npz", **arrays, **({} if labels is None else {"labels": labels}))


def samples(name, folder):
    arrays = np.load(folder / f"{name}-samples.npz")
    return arrays["calibration"], arrays["test"], arrays["expected"], arrays.get("labels")


def config_for(model, bits):
    """The first and last layers' weights, and all activations, have 8 bits."""
    layers = [row["name"] for row in mq.summary(model).rows if row["weights"] and row["op"] != "batch_norm"]
    ends = {name: {"weights": "int8/channel"} for name in (layers[0], layers[-1])}
    return mq.Config() if bits == 8 else mq.Config(f"int{bits}/channel/full", overrides=ends)


def our_layers(name, bits, folder):
    """With the peer's tensors quantized: each layer's weights and its input."""
    import torch
    from contenders.resnets import resnet

    net, (calibration, test, _, _) = resnet(name), samples(name, folder)
    net.load_state_dict(torch.load(folder / f"{name}.pt"))
    net.to(memory_format=torch.channels_last)
    q, seconds = timed(mq.refine, mq.quantize_layers(net, config_for(net, bits)), calibration)
    return mq.predict(q, test, batch_size=BATCH), seconds


def brevitas(name, bits, method, folder):
    record = folder / f"{name}-{bits}-{method}.json"
    if not record.exists():
        command = [python_for("brevitas"), "-m", "contenders.brevitas_rounding", folder, name, str(bits), method]
        record.write_text(subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.PIPE, text=True).stdout)
    return np.load(record.with_suffix(".npy")), json.loads(record.read_text().splitlines()[-1])["cpu_seconds"]


def peers(name, folder):
    _, _, expected, labels = samples(name, folder)
    os.environ.update(TIMED)
    for bits in (4, 3):
        theirs = {method: brevitas(name, bits, method, folder) for method in ("gptq", "qronos")}
        for method, (found, seconds) in theirs.items():
            yield f"{name} {bits} bits {method:7}{quality(name, found, expected, labels)}, {seconds:.0f} s", True
        found, seconds = on("torch", our_layers, name, bits, folder)
        lead = decibels(expected, found) - max(decibels(expected, other) for other, _ in theirs.values())
        share = seconds / theirs["gptq"][1]
        line = f"{name} {bits} bits refine {quality(name, found, expected, labels)}, {seconds:.0f} s"
        yield f"{line}: {lead:+.1f} dB in {share:.2f} of GPTQ's time", lead >= LEAD_DB and share <= OF_GPTQ_TIME


def program(name, bits, folder, method="refine"):
    """The integer program's outputs, the CPU time of the method, and the model's size."""
    from multiquant.searching.options import stored_bytes

    model, (calibration, test, _, _) = mq.load(folder / f"{name}.safetensors"), samples(name, folder)
    q = mq.quantize(model, config_for(model, bits), example=calibration[:1])
    _, seconds = timed(getattr(mq, method), q, calibration, batch_size=32)
    mq.convert(q)  # which raises unless eval mode is the integer program
    return scores(q, test), seconds, stored_bytes(q._as_data())


def programs(name, folder):
    _, _, expected, labels = samples(name, folder)
    for bits in (8, 4, 3):
        found, is_met = on("torch", program, name, bits, folder)[0], True
        if bits > 3:
            calibrated = on("torch", program, name, bits, folder, "calibrate")[0]
            yield f"{name} {bits} bits calibrate {quality(name, calibrated, expected, labels)}", True
            is_met = decibels(expected, found) >= decibels(expected, calibrated)
        if (name, bits) in LIMITS:
            (most, least), classes = LIMITS[name, bits], found.argmax(1)
            drop = np.mean(expected.argmax(1) == labels) - np.mean(classes == labels)
            is_met &= drop <= most and np.mean(classes == expected.argmax(1)) >= least
        yield f"{name} {bits} bits refine    {quality(name, found, expected, labels)}", is_met


def backends(name, folder):
    found = {x: decibels(samples(name, folder)[2], on(x, program, name, 4, folder)[0]) for x in BACKENDS}
    figures = ", ".join(f"{backend} {value:.2f} dB" for backend, value in found.items())
    yield f"{name} 4 bits: {figures}", np.ptp(list(found.values())) <= SPREAD_DB


def searched(name, bits, folder):
    calibration, test, _, _ = samples(name, folder)
    layer = mq.quantize(mq.nn.Linear(1, 1), example=np.ones((1, 1)))
    timed(mq.search, layer, calibration.reshape(-1, 1)[:16], max_bytes=99)  # so that no timed call imports anything
    uniform, seconds, budget = program(name, bits, folder)
    found, own_seconds = timed(mq.search, mq.load(folder / f"{name}.safetensors"), calibration, max_bytes=budget)
    found.save(folder / f"{name}-{bits}.html")
    return uniform, budget, scores(found.model, test), found.bytes, own_seconds / seconds


def search(name, folder):
    _, _, expected, labels = samples(name, folder)
    os.environ.update(TIMED)
    for bits in (4, 3):
        uniform, budget, found, size, times = on("torch", searched, name, bits, folder)
        yield f"{name} {bits} bits {quality(name, uniform, expected, labels)}, {budget:,} bytes", True
        is_met = decibels(expected, found) > decibels(expected, uniform) and size <= budget and times <= OF_REFINE_TIME
        yield f"{name} search {quality(name, found, expected, labels)}, {size:,} bytes, {times:.1f} refines", is_met


def main():
    runs = {peers: RESNETS, programs: RESNETS + TINY, backends: ("resnet18", "kws"), search: ("resnet18", "kws", "vww")}
    by_name = {run.__name__: run for run in runs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=by_name)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    args = parser.parse_args()
    run, folder = by_name[args.run], args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    names = args.models or runs[run]
    for name in names:
        if not (folder / f"{name}-samples.npz").exists():
            on("tensorflow" if name in TINY else "torch", prepare, name, args.data, folder)
    return show(result for name in names for result in run(name, folder))


if __name__ == "__main__":
    sys.exit(main())
