"""Seeded random fixed-point operations, on every backend and in quantizeml 1.2.5.

    python benchmarks/against_quantizeml.py [--trials N] [--seed N] [--env FOLDER] [BACKEND ...]

quantizeml needs an older TensorFlow, so it runs in an environment of its own, which the first run
makes (about 3 GB). Operands and results travel in .npz files. Codes, widths, scales, shifts and floats
must be equal, both sides must refuse the same operands, and gradients must agree to 1e-5 of their
largest. Operands stay clear of the differences that docs/fixedpoint.md lists. Exits with 1 on a mismatch.
"""

import argparse
import collections
import operator
import os
import subprocess
import sys
import tempfile
import types
import venv
from pathlib import Path

import numpy as np

PEER = "quantizeml==1.2.5"
BACKENDS = ("numpy", "torch", "tensorflow", "mindspore")
GRADIENT_TOLERANCE = 1e-5


def draw(rng):
    """One trial's operands, as arrays. Products stay below 2^24."""
    channels = int(rng.integers(2, 5))

    def maybe_per_axis(make):
        return make((channels,) if rng.random() < 0.5 else ())

    def codes(bits, *shape):  # some of them out of range
        return np.rint(rng.uniform(-1.2, 1.2, shape) * 2.0**bits)

    bits, other_bits = rng.integers(3, 10, 2)
    operands = {
        "bits": bits,
        "other_bits": other_bits,
        "wider": rng.integers(9, 24),
        "narrower": rng.integers(2, 9),
        "number": rng.integers(-9, 10),
        "flag": rng.integers(2),
        "a": codes(bits, 2, 3, channels),
        "b": codes(other_bits, 3, channels),
        "rows": codes(4, 2, 2, 3),
        "matrix": codes(other_bits, channels, channels),
        "a_frac": maybe_per_axis(lambda shape: rng.integers(-2, 8, shape)),
        "b_frac": maybe_per_axis(lambda shape: rng.integers(-2, 8, shape)),
        "shift": maybe_per_axis(lambda shape: rng.integers(-1, 5, shape)),
        "a_scales": maybe_per_axis(lambda shape: 10 ** rng.uniform(-3, 1, shape)),
        "b_scales": maybe_per_axis(lambda shape: 10 ** rng.uniform(-3, 1, shape)),
        "ranges": 10 ** rng.uniform(-2, 3, channels),
        "rates": rng.uniform(0.5, 2, channels),
        "floats": rng.normal(size=(3, channels)) * 10 ** rng.uniform(-2, 2),
        "ties": codes(6, 3, channels) / 2.0 ** rng.integers(0, 5),
    }
    return {name: np.asarray(value, np.float32) for name, value in operands.items()}


def operations(api, arrays):
    """By name, functions of no argument, and functions of the floats whose gradient is compared too."""
    FixedPoint, QFloat = api.FixedPoint, api.QFloat
    t = types.SimpleNamespace(**{name: api.tensor(value) for name, value in arrays.items()})
    bits, other_bits, wider, narrower, number, flag = (
        int(arrays[name]) for name in ("bits", "other_bits", "wider", "narrower", "number", "flag")
    )
    a, b = FixedPoint(t.a, bits, t.a_frac), FixedPoint(t.b, other_bits, t.b_frac)
    like_a, matrix = FixedPoint(t.b, other_bits, t.a_frac), FixedPoint(t.matrix, other_bits, t.b_frac)
    qa, qb, qmatrix = QFloat(a, t.a_scales), QFloat(b, t.b_scales), QFloat(matrix, t.b_scales)
    bound = api.absolute(like_a)

    def output(x):
        per_axis = bool(flag)
        quantizer = api.OutputQuantizer(narrower, True, "per-axis" if per_axis else "per-tensor")
        ranges, rates = (arrays[name] if per_axis else arrays[name][0] for name in ("ranges", "rates"))
        api.set_ranges(quantizer, x.shape, ranges, rates)
        return quantizer(x)

    def dense(x):
        inputs = FixedPoint(t.rows, 4, 2)
        total = api.matmul(inputs.promote(15), api.WeightQuantizer(4)(x))
        return total + api.AlignedWeightQuantizer(8)(x[0], total)

    plain = {
        "FixedPoint": lambda: (a, a.to_float()),
        "max_frac_bits": lambda: FixedPoint.max_frac_bits(bits, t.ranges, bool(flag)),
        "quantize": lambda: (FixedPoint.quantize(t.ties, bits, t.a_frac), FixedPoint.quantize(t.floats, bits)),
        "quantize, integers": lambda: FixedPoint.quantize(t.b, bits),
        "promote": lambda: a.promote(other_bits),
        "rescale": lambda: a.rescale(t.b_frac, other_bits),
        "upscale": lambda: a.upscale(t.a_frac + t.shift, wider),
        "downscale": lambda: a.downscale(t.a_frac - t.shift),
        "expand": lambda: a.expand(wider),
        "align": lambda: a.align(b, wider),
        "shift": lambda: (a.shift(t.shift), a.shift(-t.shift)),
        "<<": lambda: a << t.shift,
        ">>": lambda: a >> t.shift,
        "+ and -": lambda: (a + like_a, a - like_a, a + number, a - number),
        "+, unaligned": lambda: a + b,
        "*": lambda: (api.multiply(a, b), api.multiply(a.promote(wider), b)),
        "@": lambda: api.matmul(a.promote(wider), matrix),
        "/": lambda: a / b,
        "/ by an int": lambda: a / number,
        "comparisons": lambda: tuple(getattr(operator, name)(a, b) for name in ("lt", "le", "eq", "ne", "ge", "gt")),
        "abs and sign": lambda: (api.absolute(a), a.sign),
        "clamp": lambda: api.clamp(a, FixedPoint(-bound.values, other_bits, t.a_frac), bound),
        "indexing": lambda: (a[1], a[:, 1:], a[..., 1], a[0, :, ::2], qa[..., :2], qa[1, 2]),
        "QFloat": lambda: (qa, qa.to_float()),
        "optimal_scales": lambda: QFloat.optimal_scales(t.ranges, bits),
        "quantize_scales": lambda: QFloat.quantize_scales(t.a_scales, narrower),
        "to_fixed_point": lambda: qa.promote(wider).to_fixed_point(narrower),
        "QFloat upscale": lambda: (qa.upscale(t.a_frac + t.shift, wider), qa.expand(wider)),
        "QFloat + and -": lambda: (qa + QFloat(like_a, t.a_scales), qa - QFloat(like_a, t.a_scales)),
        "QFloat +, other scales": lambda: qa + QFloat(like_a, t.b_scales),
        "FixedPoint * QFloat": lambda: api.multiply(a.promote(wider), qb),
        "QFloat * QFloat": lambda: api.multiply(qa.promote(wider), qb),
        "FixedPoint @ QFloat": lambda: api.matmul(a.promote(wider), qmatrix),
        "QFloat @ QFloat": lambda: api.matmul(qa.promote(wider), qmatrix),
        "QFloat /": lambda: (qa / (number + 0.5), api.divide(qa, b)),
        "OutputQuantizer": lambda: (output(a), output(qa)),
        # Values only: quantizeml lets a gradient through the frac_bits of quantized scales.
        "a dense layer, narrowed": lambda: output(dense(t.floats)),
        "Dequantizer": lambda: tuple(api.Dequantizer()([a, qa, t.floats])),
    }
    trained = {
        "quantize, trained": lambda x: FixedPoint.quantize(x, bits, t.a_frac).downscale(t.a_frac - 1)[0],
        "QFloat.quantize": lambda x: QFloat.quantize(x, bits, t.a_scales, t.a_frac),
        "WeightQuantizer": lambda x: api.WeightQuantizer(narrower, bool(number % 2), -1 if flag else None)(x),
        "WeightQuantizer, fp": lambda x: api.WeightQuantizer(narrower, fp_quantizer=True)(x),
        "WeightQuantizer, depthwise": lambda x: api.WeightQuantizer(narrower, axis=-2)(x[None, :, :, None]),
        "AlignedWeightQuantizer": lambda x: api.AlignedWeightQuantizer(narrower)(x[0], qa.promote(wider)),
        "OutputQuantizer, trained": lambda x: output(QFloat.quantize(x[None], 12, t.a_scales)),
        "a dense layer": dense,
    }
    return plain, trained


def flattened(api, result):
    if isinstance(result, tuple):
        return [array for item in result for array in flattened(api, item)]
    if isinstance(result, api.QFloat):
        return flattened(api, (result.fp, result.scales))
    if isinstance(result, api.FixedPoint):
        return [*flattened(api, (result.values, result.frac_bits)), np.array(result.value_bits)]
    return [api.to_numpy(result)]


def compute(api, source, target):
    trials, results = collections.defaultdict(dict), {}
    for key, value in np.load(source).items():
        trial, name = key.split("|")
        trials[trial][name] = value
    for trial, arrays in trials.items():
        plain, trained = operations(api, arrays)
        x = api.tensor(arrays["floats"])
        for name, function in (plain | trained).items():
            try:
                found = flattened(api, function(x) if name in trained else function())
            except api.refusals:
                results[f"{name}|{trial}|refused"] = np.array(True)
                continue
            results |= {f"{name}|{trial}|{index}": array for index, array in enumerate(found)}
            if name in trained and api.gradient is not None:
                results[f"{name}|{trial}|gradient"] = api.gradient(lambda x, f=function: weighed(api, f(x)), x)
    np.savez(target, **results)


def weighed(api, result):
    floats = result.to_float()
    return floats * api.tensor(np.random.default_rng(0).normal(size=tuple(floats.shape)).astype(np.float32))


def theirs():
    import tensorflow as tf
    from quantizeml import layers, tensors

    def gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(function(x))
        return tape.gradient(total, x).numpy()

    def set_ranges(quantizer, shape, ranges, rates):
        quantizer.build(shape)
        quantizer.set_weights([ranges, rates])

    return types.SimpleNamespace(
        **vars(layers) | vars(tensors),
        **{"tensor": tf.constant, "to_numpy": np.array, "gradient": gradient, "set_ranges": set_ranges},
        **{"multiply": tf.multiply, "matmul": tf.matmul, "divide": tf.divide, "absolute": tf.abs},
        clamp=tf.clip_by_value,
        refusals=(ValueError, tf.errors.InvalidArgumentError),
    )


def ours():
    import multiquant as mq

    def gradient(function, x):
        return mq.to_numpy(mq.value_and_grad(lambda x: mq.ops.sum(function(x)))(x)[1][0])

    def set_ranges(quantizer, shape, ranges, rates):
        mq.load_state_dict(quantizer, {"range_max": ranges, "rescaling_rate": rates})

    return types.SimpleNamespace(
        **{name: getattr(mq.fixedpoint, name) for name in mq.fixedpoint.__all__},
        **{"tensor": mq.tensor, "to_numpy": mq.to_numpy, "set_ranges": set_ranges},
        **{"multiply": operator.mul, "matmul": operator.matmul, "divide": operator.truediv, "absolute": abs},
        gradient=None if mq.backend() == "numpy" else gradient,
        clamp=mq.fixedpoint.FixedPoint.clamp,
        refusals=mq.Error,
    )


def by_operation(path, gradients):
    found = collections.defaultdict(dict)
    for key, value in np.load(path).items():
        name, trial, part = key.split("|")
        if gradients or part != "gradient":
            found[name, trial][part] = value
    return found


def agree(part, actual, expected):
    if part != "gradient":
        return np.array_equal(actual, expected)
    return np.abs(actual - expected).max() <= GRADIENT_TOLERANCE * np.abs(expected).max()


def compare(backend, actual, expected):
    wrong = [
        key
        for key, parts in expected.items()
        if parts.keys() != actual[key].keys() or not all(agree(part, actual[key][part], parts[part]) for part in parts)
    ]
    refused, gradients = (sum(part in parts for parts in expected.values()) for part in ("refused", "gradient"))
    print(f"{backend}: {len(wrong)} of {len(expected)} differ ({refused} are refusals, {gradients} have gradients)")
    for key in wrong[:3]:
        print(f"  {key[0]}, trial {key[1]}:\n    ours {actual[key]}\n    theirs {expected[key]}")
    return not wrong


def peer_python(folder):
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", PEER], check=True)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backends", nargs="*", default=BACKENDS)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--env", type=Path, default=Path.home() / ".cache/multiquant/quantizeml")
    parser.add_argument("--compute", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.compute:
        side, source, target = args.compute
        return compute(theirs() if side == "theirs" else ours(), source, target)
    rng = np.random.default_rng(args.seed)
    with tempfile.TemporaryDirectory() as folder:
        source, expected, actual = (f"{folder}/{name}.npz" for name in ("operands", "theirs", "ours"))
        np.savez(source, **{f"{trial}|{k}": v for trial in range(args.trials) for k, v in draw(rng).items()})
        command = [peer_python(args.env), __file__, "--compute", "theirs", source, expected]
        peer = subprocess.run(command, capture_output=True, text=True)
        if peer.returncode:
            return f"quantizeml failed:\n{peer.stderr[-3000:]}"
        passed = []
        for backend in args.backends:
            command = [sys.executable, __file__, "--compute", "ours", source, actual]
            subprocess.run(command, env=os.environ | {"MULTIQUANT_BACKEND": backend}, check=True)
            passed.append(compare(backend, *(by_operation(path, backend != "numpy") for path in (actual, expected))))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
