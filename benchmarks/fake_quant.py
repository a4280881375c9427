"""Fake quantization, forward and backward, against a ReLU and the framework's own operation.

    python benchmarks/fake_quant.py [torch] [tensorflow] [mindspore]

Fake quantization is bound by memory, so a ReLU of the same tensor is the limit. All candidates
take turns in one process, and the medians are compared. Exits with 1 if a target is missed.
"""

import os
import subprocess
import sys
import time

import numpy as np

import multiquant as mq

SHAPE = (128, 32, 32, 32)  # 4.2M values
ROUNDS = 60
OF_RELU, OF_OWN, STOCHASTIC_OF_NEAREST = 1.5, 1.1, 3.0
FLOAT_FORMATS_OF_RELU = {"fp8e4m3": 2.0, "mxfp4": 3.0}  # quantizers in training, which also measure their scales


def torch_setup(x, scales, zeros):
    import torch

    x.requires_grad_()
    upstream, whole_zeros = torch.ones_like(x), zeros.int()
    own = {
        "tensor": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.02, 128, 0, 255),
        "channel": lambda x: torch.fake_quantize_per_channel_affine(x, scales, whole_zeros, 3, 0, 255),
    }
    return torch.relu, own, lambda function: lambda: torch.autograd.grad(function(x), x, upstream)


def tensorflow_setup(x, scales, zeros):
    import tensorflow as tf

    upstream, low, high = tf.ones_like(x), scales * -128, scales * 127
    own = {
        "tensor": lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -2.56, 2.54),
        "channel": lambda x: tf.quantization.fake_quant_with_min_max_vars_per_channel(x, low, high),
    }

    def both_passes(function):
        @tf.function(autograph=False)
        def run(x, upstream):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x)
            return y, tape.gradient(y, x, upstream)

        graph = run.get_concrete_function(x, upstream)
        return lambda: graph(x, upstream)

    return tf.nn.relu, own, both_passes


def mindspore_setup(x, scales, zeros):
    from mindspore import ops

    upstream = ops.ones_like(x)

    def both_passes(function):
        gradient = ops.GradOperation(sens_param=True)(function)
        return lambda: gradient(x, upstream).asnumpy()

    return ops.relu, {}, both_passes


SETUPS = {"torch": torch_setup, "tensorflow": tensorflow_setup, "mindspore": mindspore_setup}


def milliseconds(runs):
    times = {name: [] for name in runs}
    order = np.random.default_rng(0)
    for _ in range(3 + ROUNDS):
        for name in order.permutation(list(runs)):
            start = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * np.array(values[3:]) for name, values in times.items()}


def calling(module):
    return lambda x: module(x)  # given a module, MindSpore would differentiate by its parameters too


def measure():
    x = mq.tensor(np.random.default_rng(0).normal(size=SHAPE))
    scales, zeros = mq.tensor(np.linspace(0.01, 0.03, SHAPE[-1])), mq.tensor(np.full(SHAPE[-1], 128.0))
    relu, own, both_passes = SETUPS[mq.backend()](x, scales, zeros)
    functions = {
        "relu": relu,
        "tensor": lambda x: mq.quant.fake_quant(x, 0.02, 128, 0, 255),
        "channel": lambda x: mq.quant.fake_quant(x, scales, zeros, 0, 255, axis=-1),
        "stochastic": lambda x: mq.quant.stochastic_round(x),
        **{spec: calling(mq.nn.Quantizer(spec)) for spec in FLOAT_FORMATS_OF_RELU},
        **{f"own {name}": function for name, function in own.items()},
    }
    rounds = milliseconds({name: both_passes(function) for name, function in functions.items()})
    times = {name: np.median(values) for name, values in rounds.items()}
    checks = [(name, "relu", OF_RELU) for name in ("tensor", "channel")]
    checks += [(name, f"own {name}", OF_OWN) for name in own]
    checks += [("stochastic", "tensor", STOCHASTIC_OF_NEAREST)]
    checks += [(spec, "relu", most) for spec, most in FLOAT_FORMATS_OF_RELU.items()]
    for name, peer, target in checks:
        ratio = times[name] / times[peer]
        low, high = np.percentile(rounds[name] / rounds[peer], [25, 75])
        print(
            f"{mq.backend():11}{name:11}{times[name]:6.2f} ms / {peer:12}{times[peer]:6.2f} ms = {ratio:4.2f}"
            f", quartiles {low:.2f} to {high:.2f}  (at most {target}){'' if ratio <= target else '  MISSED'}"
        )
    return all(times[name] <= target * times[peer] for name, peer, target in checks)


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        sys.exit(0 if measure() else 1)
    command = [sys.executable, __file__, "--here"]
    runs = [subprocess.run(command, env=os.environ | {"MULTIQUANT_BACKEND": n}) for n in sys.argv[1:] or SETUPS]
    sys.exit(max(run.returncode for run in runs))
