"""Each target's files on its runtime, beside the files of that runtime's own quantizer.

    python benchmarks/targets.py micro DATA FOLDER [MODEL ...]   TFLite Micro and Vela: bits, size and arena
    python benchmarks/targets.py bits DATA FOLDER [MODEL ...]    ONNX Runtime, LiteRT and OpenVINO: identical outputs
    python benchmarks/targets.py speed DATA FOLDER [MODEL ...]   the same three: time on one thread, at a batch of 1

DATA is as for calibration.py. FOLDER gets the files, and `speed` makes only those that it lacks. It needs pillow and
transformers, and the extras of all targets. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import functools
import sys
import warnings
from pathlib import Path

import numpy as np
from calibration import TINY, case, photographs, scores
from contenders import converters
from reference import medians, on, show

import multiquant as mq
from multiquant.targets.runtimes.process import opened, started
from multiquant.workflow.export_check import _arena_of

LARGE = ("resnet18", "resnet50", "mobilenet")
SUFFIXES = {"onnxruntime": "onnx", "openvino": "onnx", "litert": "tflite"}
MOST_SIZE, MOST_TIME, LEAST_IDENTICAL = 1.02, 1.05, 0.999


def mobilenet_case(data, size, alpha):
    mq.tensor(0)  # so that the library sets Keras up
    import keras

    x = np.asarray(keras.ops.image.resize(photographs(data)[0].transpose(0, 2, 3, 1), (size, size))) * 2 - 1
    return converters.keras_mobilenet(x[::4], alpha), x[::4], x[1::4]


def calibrated(model, x, *specs, target):
    with warnings.catch_warnings(action="ignore", category=mq.AccuracyWarning):
        return mq.calibrate(mq.quantize(model, mq.Config(*specs, target=target), example=x[:1]), x)


def arena_of(path):
    with opened("micro", path.read_bytes()) as session:
        return _arena_of(session)


def on_cpu(path):
    with started("vela") as process:
        return len(process.call("ask_module", "compile_for", path.read_bytes(), "ethos-u55-128")[0])


def micro(name, data, folder):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from micro_tensors import differing_steps

    model, calibration, x = mobilenet_case(data, 96, 0.75) if name == "mobilenet" else case(name, data)[:3]
    converters.tflite_file(model, calibration, theirs := folder / f"{name}.converter.tflite")
    size, arena, lines = theirs.stat().st_size, arena_of(theirs), []
    for bits in (8, 4):
        q = calibrated(model, calibration, f"int{bits}/channel", f"uint{bits}", target="tflite-micro")
        with warnings.catch_warnings(action="ignore", category=mq.AccuracyWarning):
            report = mq.export(q, folder / f"{name}.{bits}.tflite", check=x, io="int8")
        wrong, steps = differing_steps(q, report.path, x[:4])
        kinds = len(np.unique(mq.predict(q, x), axis=0))
        text = f"{report.identical:.2%} identical over {report.samples} samples ({kinds} different outputs)"
        lines.append(
            (
                f"{name}, {bits} bits: {text}; {len(wrong)} of {steps} steps differ",
                report.identical == 1 and not wrong and kinds > 1,
            )
        )
        text = f"file {report.bytes:,} / {size:,} bytes, arena {report.arena_bytes:,} / {arena:,}"
        lines.append(
            (
                f"{name}, {bits} bits, ours / the converter's 8 bits: {text}",
                max(report.bytes / size, report.arena_bytes / arena * (bits == 8)) <= MOST_SIZE,
            )
        )
    mq.export(calibrated(model, calibration, target="ethos-u"), ours := folder / f"{name}.npu.tflite", io="int8")
    counts = on_cpu(ours), on_cpu(theirs)
    return [*lines, ("{}: Vela leaves {} / {} operators to the CPU".format(name, *counts), not counts[0])]


@functools.cache
def weights_here():
    with started("onnx_runtime") as process:
        return "int7/channel" if process.call("ask_module", "saturates") else "int8/channel"


def torch_case(name, data):
    if name != "mobilenet":
        return case(name, data)[:3]
    x = photographs(data)[0] * 2 - 1
    return converters.torch_mobilenet(x[::4]), x[::4], x[1::4]


def bits(name, data, folder):
    (model, calibration, x), lines = torch_case(name, data), []
    for target, suffix in SUFFIXES.items():
        q = calibrated(model, calibration, weights_here() if suffix == "onnx" else "int8/channel", target=target)
        layout = "channels_last" if suffix == "tflite" else None
        report = mq.export(q, folder / f"{name}.{target}.{suffix}", check=x[:64], layout=layout)
        kinds = len(np.unique(scores(q, x[:8]), axis=0))
        is_promised = name != "mobilenet" and target != "openvino"
        text = f"{report.identical:.3%} identical over {report.samples} samples, at most {report.max_lsb} step(s) apart"
        text += f", {report.changed} changed; {report.float_sqnr_db:.1f} dB from float"
        lines.append((f"{name} on {target}: {text}", kinds == 8 and report.identical >= LEAST_IDENTICAL * is_promised))
    return lines


def write_onnx_peers(name, data, folder):
    model, calibration, _ = torch_case(name, data)
    paths = folder / f"{name}.float.onnx", folder / f"{name}.static.onnx"
    converters.onnx_files(model, calibration[:16], *paths, seven_bits=weights_here().startswith("int7"))


def write_tflite_peer(name, data, folder):
    if name == "mobilenet":  # Keras's differs from torch's in its padding, so both files are made from Keras's
        model, x, _ = mobilenet_case(data, 224, 1.0)
        mq.export(calibrated(model, x[:16], target="litert"), folder / "mobilenet.keras.tflite")
    else:
        x = photographs(data)[0][:16].transpose(0, 2, 3, 1)
        model = converters.keras_resnet(*{"resnet18": ((2, 2, 2, 2), False), "resnet50": ((3, 4, 6, 3), True)}[name])
    converters.tflite_file(
        converters.with_statistics(model, x[:16]), x[:16], folder / f"{name}.converter.tflite", "float"
    )


def runner(target, path, x):
    """A function that runs the file once, on one thread."""
    if target == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return functools.partial(onnxruntime.InferenceSession(path, options).run, None, {"input": x})
    if target == "litert":
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path), num_threads=1)
        interpreter.allocate_tensors()
        interpreter.set_tensor(
            interpreter.get_input_details()[0]["index"], np.ascontiguousarray(x.transpose(0, 2, 3, 1))
        )
        return interpreter.invoke
    from multiquant.targets.runtimes.open_vino import CORE

    precision = {} if target == "openvino's default" else {"INFERENCE_PRECISION_HINT": "f32"}
    request = CORE.compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": 1} | precision).create_infer_request()
    return functools.partial(request.infer, [x])


def share_in_integers(path):
    """Of OpenVINO's convolutions and dense layers, how many run in integers, and how many there are."""
    from multiquant.targets.runtimes.open_vino import CORE

    infos = [op.get_rt_info() for op in CORE.compile_model(path, "CPU").get_runtime_model().get_ops()]
    layers = [info for info in infos if info["layerType"].astype(str) in ("Convolution", "FullyConnected", "MatMul")]
    return sum(info["runtimePrecision"].astype(str) in ("u8", "i8") for info in layers), len(layers)


def times(name, data, folder):
    x, lines = np.ascontiguousarray(photographs(data)[0][:1]), []
    ours_in_tflite = "keras.tflite" if name == "mobilenet" else "litert.tflite"
    for target, ours, theirs, peer, most in (
        ("onnxruntime", "onnxruntime.onnx", "static.onnx", "quantize_static's", MOST_TIME),
        ("litert", ours_in_tflite, "converter.tflite", "the converter's", MOST_TIME),
        ("openvino", "openvino.onnx", "float.onnx", "float32's", 1),
        ("openvino's default", "openvino.onnx", "float.onnx", "the float file's", np.inf),
    ):
        first, second = medians([runner(target, folder / f"{name}.{file}", x) for file in (ours, theirs)], rounds=200)
        text = f"{1000 * first:.2f} ms, {first / second:.2f} of {peer} {1000 * second:.2f} ms"
        lines.append((f"{name} on {target}: {text}", first <= most * second))
    counts = share_in_integers(folder / f"{name}.openvino.onnx")
    return [*lines, ("{} on openvino: {} of {} layers in integers".format(name, *counts), counts[0] == counts[1])]


def speed(name, data, folder):
    for backend, write, file in (
        ("torch", bits, "litert.tflite"),
        ("torch", write_onnx_peers, "static.onnx"),
        ("tensorflow", write_tflite_peer, "converter.tflite"),
    ):
        if not (folder / f"{name}.{file}").exists():
            on(backend, quietly, write, name, data, folder)
    return on("numpy", times, name, data, folder)


def quietly(function, *arguments):
    with contextlib.redirect_stdout(sys.stderr):  # the converter prints the model
        return function(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=["micro", "bits", "speed"])
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    args = parser.parse_args()
    (folder := args.folder / ("micro" if args.run == "micro" else "large")).mkdir(parents=True, exist_ok=True)
    run = {
        "micro": functools.partial(on, "tensorflow", quietly, micro),
        "bits": functools.partial(on, "torch", quietly, bits),
        "speed": speed,
    }[args.run]
    names = args.models or ((*TINY, "mobilenet") if args.run == "micro" else LARGE)
    return show(line for name in names for line in run(name, args.data, folder))


if __name__ == "__main__":
    sys.exit(main())
