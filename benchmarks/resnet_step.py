"""A quantized training step of a pretrained ResNet-18 on PyTorch, against its float step and against torch.ao.

    python benchmarks/resnet_step.py

All three train at 8 bits or in float on 16 images of 224x224, with Adam, and take turns. The native model and
torch.ao get channels-last memory and the fused Adam. Exits with 1 if ours is above 1.25, or behind torch.ao.
"""

import copy
import statistics
import sys
import time
import warnings

import numpy as np
from calibration import resnet18
from reference import on, show

import multiquant as mq

BATCH, STEPS, WARMING, ROUNDS, MOST, LR = 16, 4, 2, 4, 1.25, 1e-4


def stepping(model, x, y):
    """A function that takes some steps, and calls `tick` before each."""
    import torch

    model, images = model.to(memory_format=torch.channels_last), torch.from_numpy(x)
    images, optimizer = (
        images.to(memory_format=torch.channels_last),
        torch.optim.Adam(model.parameters(), LR, fused=True),
    )

    def run(count, tick):
        for _ in range(count):
            tick(0)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), torch.from_numpy(y)).backward()
            optimizer.step()

    return run


def measure():
    import torch
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    random, net = np.random.default_rng(0), resnet18().train()
    x, y = random.standard_normal((BATCH, 3, 224, 224), np.float32), random.integers(1000, size=BATCH)
    q, mapping = mq.quantize(net, example=x[:1]), get_default_qat_qconfig_mapping("x86")
    with warnings.catch_warnings(action="ignore"):
        peer = quantize_fx.prepare_qat_fx(copy.deepcopy(net), mapping, (torch.from_numpy(x),))
    runs = {
        "float": stepping(net, x, y),
        "torch.ao": stepping(peer, x, y),
        "multiquant": lambda count, tick: mq.fit(q, [(x, y)] * count, lr=LR, schedule=tick, progress=False),
    }
    ticks, times = [], {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            run(WARMING + STEPS + 1, lambda progress: ticks.append(time.perf_counter()) or 1.0)
            times[name] += np.diff(ticks[-STEPS - 1 :]).tolist()
    return {name: statistics.median(found) for name, found in times.items()}


if __name__ == "__main__":
    seconds = on("torch", measure)
    most = dict.fromkeys(seconds, np.inf) | {"multiquant": min(MOST * seconds["float"], seconds["torch.ao"])}
    sys.exit(show((f"{k}: {1000 * x:.0f} ms, {x / seconds['float']:.2f}", x <= most[k]) for k, x in seconds.items()))
