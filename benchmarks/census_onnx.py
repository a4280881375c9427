"""The census's models as their frameworks export them to ONNX, read by `mq.load`.

    python benchmarks/census_onnx.py export FOLDER [NAME ...]   writes the files that FOLDER lacks
    python benchmarks/census_onnx.py load FOLDER [NAME ...]     reads them, and the published file of all-MiniLM-L6-v2

torch writes each model twice: by its tracer with a batch of 1, and by torch.export with a free batch. It needs
transformers, onnxscript and tf2onnx. MindSpore's exporter writes its own. Exits with 1 if a file does not load to
within 1e-4 of ONNX Runtime's largest output, or if fewer than 90% go on to an integer program.
"""

import argparse
import contextlib
import io
import sys
import warnings
from pathlib import Path

import census
import numpy as np
from reference import on, show

import multiquant as mq

MOST_ERROR, LEAST_CONVERTED = 1e-4, 0.9


def by_torch(model, x):
    import torch

    example, free = torch.as_tensor(x).to(torch.int64 if x.dtype.kind == "i" else torch.float32), [{0: "batch"}]
    yield "traced", lambda path: torch.onnx.export(model, (example[:1],), path, dynamo=False, opset_version=17)
    yield "exported", lambda path: torch.onnx.export(model, (example[:2],), path, dynamic_shapes=free)


def by_tensorflow(model, x):
    yield "keras", lambda path: model.export(path, format="onnx")


def by_mindspore(model, x):
    import mindspore

    yield "mindspore", lambda path: mindspore.export(model, mq.tensor(x[:1]), file_name=path, file_format="ONNX")


def export_all(folder, names):
    for name in census.models().MODELS:
        stem = census.stem_of(folder, name)
        if name not in names and (names or Path(f"{stem}.npy").exists()):
            continue
        model, x, _ = census.built(name)
        for label, write in globals()[f"by_{mq.backend()}"](model, x):
            try:
                with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                    write(f"{stem}.{label}.onnx")
            except Exception as error:
                print(f"{name} cannot be exported ({label}): {' '.join(str(error).split()):.150}", flush=True)
        np.save(f"{stem}.npy", x[:8])


def on_runtime(session, inputs):
    """The first output, one sample at a time."""
    types = {
        "tensor(float)": np.float32,
        "tensor(int64)": np.int64,
        "tensor(int32)": np.int32,
        "tensor(uint8)": np.uint8,
    }
    ports = session.get_inputs()
    feeds = [{p.name: x[i : i + 1].astype(types[p.type]) for p, x in zip(ports, inputs, strict=True)} for i in range(3)]
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def survey(path, inputs):
    """A line, whether the file loads rightly, and whether it converts. None if ONNX Runtime cannot run it."""
    import onnxruntime

    try:
        expected = on_runtime(onnxruntime.InferenceSession(path), inputs)
    except Exception:
        return None
    try:
        model = mq.load(path, example=inputs)
        found = mq.predict(model, tuple(x[:3] for x in inputs))
    except mq.Error as error:
        return f"{Path(path).name}: {error!s:.400}", False, False
    error = np.abs((next(iter(found.values())) if isinstance(found, dict) else found) - expected).max()
    error /= np.abs(expected).max()
    line = f"{Path(path).name}: {len(mq.summary(model).rows)} nodes, off by {error:.1e}"
    try:
        with warnings.catch_warnings(action="ignore"):
            mq.convert(mq.calibrate(mq.quantize(model, example=inputs), inputs))
    except mq.Error as refusal:
        return f"{line}, but {' '.join(str(refusal).split()):.300}", error <= MOST_ERROR, False
    return line, error <= MOST_ERROR, True


def published():
    import huggingface_hub

    tokens = np.random.default_rng(0).integers(1000, 20000, (8, 24))
    mask = (np.arange(24) < np.arange(17, 25)[:, None]).astype(np.int64)
    return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), (tokens, mask, tokens * 0)


def load_all(folder, names):
    stems = [Path(census.stem_of(folder, name)).name for name in names]
    paths = [path for path in sorted(Path(folder).glob("*.onnx")) if not names or path.name.split(".")[0] in stems]
    files = [(str(path), (np.load(path.with_name(path.name.split(".")[0] + ".npy")),)) for path in paths]
    converted = []
    for path, inputs in [*files, *([] if names else [published()])]:
        line, is_right, converts = survey(path, inputs) or (
            f"{Path(path).name}: ONNX Runtime cannot run it",
            True,
            None,
        )
        converted += [converts] * (converts is not None)
        yield line, is_right
    yield f"{sum(converted)} of {len(converted)} become integer programs", np.mean(converted) >= LEAST_CONVERTED


def load_and_show(folder, names):
    return show(load_all(folder, names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["export", "load"])
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    Path(args.folder).mkdir(parents=True, exist_ok=True)
    if args.step == "load":
        sys.exit(on("numpy", load_and_show, args.folder, args.names))
    for backend in census.FRAMEWORKS:
        on(backend, export_all, args.folder, args.names)
