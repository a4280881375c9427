"""Brevitas's GPTQ or Qronos on a folded ResNet. The steps and defaults are those of its ImageNet PTQ example.

    python -m contenders.brevitas_rounding FOLDER MODEL BITS METHOD

FOLDER has MODEL.pt (the state dict), calibration.npy and test.npy (NCHW float32). This writes the test logits
to FOLDER/MODEL-BITS-METHOD.npy, and prints the times as one line of JSON.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from brevitas import nn as qnn
from brevitas import quant
from brevitas.graph.calibrate import bias_correction_mode, calibration_mode
from brevitas.graph.gpfq import gpfq_mode
from brevitas.graph.gptq import gptq_mode
from brevitas.graph.qronos import Qronos
from brevitas.graph.quantize import layerwise_quantize
from torch import nn

from .resnets import resnet

BATCH = 32


def quantized(net, bits):
    """Quantizes each layer's weight and input. Input ranges end at the 99.999th percentile, Brevitas's default."""
    weights = quant.Int8WeightPerChannelFloatMSE.let(narrow_range=False)

    def options(width, inputs):
        return {"weight_quant": weights, "weight_bit_width": width, "input_quant": inputs}

    # Only the image has negative values. A zero point elsewhere would be 0, and cost two more percentiles.
    unsigned = quant.Uint8ActPerTensorFloat
    inner = {nn.Conv2d: (qnn.QuantConv2d, options(bits, unsigned))}
    ends = {
        nn.Conv2d: (qnn.QuantConv2d, options(8, quant.ShiftedUint8ActPerTensorFloat)),
        nn.Linear: (qnn.QuantLinear, options(8, unsigned)),
    }
    return layerwise_quantize(layerwise_quantize(net, inner, name_blacklist=["stem"]), ends)


def rounding_mode(net, method):
    skips = [path for path, layer in net.named_modules() if path.endswith("skip") and isinstance(layer, nn.Conv2d)]
    same_input = [[path, path.replace("skip", "body.0")] for path in skips]  # one pass serves both layers
    if method == "qronos":
        return gpfq_mode(net, same_input, act_order=True, algorithm_impl=Qronos)
    return gptq_mode(net, same_input, act_order=True, use_quant_activations=False)


def batches(path):
    """Channels-last images are faster. The weights must stay as they are, since GPTQ writes through a flat view."""
    return torch.from_numpy(np.load(path)).contiguous(memory_format=torch.channels_last).split(BATCH)


def feed(net, inputs):
    for batch in inputs:
        net(batch)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=("resnet18", "resnet50"))
    parser.add_argument("bits", type=int)
    parser.add_argument("method", choices=("gptq", "qronos"))
    args = parser.parse_args()
    net = resnet(args.model)
    net.load_state_dict(torch.load(args.folder / f"{args.model}.pt"))
    net, calibration = quantized(net, args.bits), batches(args.folder / "calibration.npy")

    start, cpu_start = time.perf_counter(), time.process_time()
    net(calibration[0][:1])  # the first call searches for the weights' scales, which then stay fixed
    with calibration_mode(net):
        feed(net, calibration)
    rounding_start = time.perf_counter()
    with rounding_mode(net, args.method) as rounding:
        for _ in range(rounding.num_layers):
            feed(rounding.model, calibration)
            rounding.update()
    rounding_seconds = time.perf_counter() - rounding_start
    with bias_correction_mode(net):
        feed(net, calibration)
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}

    logits = torch.cat([net(batch) for batch in batches(args.folder / "test.npy")])
    np.save(args.folder / f"{args.model}-{args.bits}-{args.method}.npy", logits.numpy())
    print(json.dumps(times | {"rounding_seconds": rounding_seconds}))


if __name__ == "__main__":
    main()
