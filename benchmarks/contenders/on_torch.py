"""Plain torch, torch.ao and Brevitas. All get channels-last memory and the fused Adam, which are the faster."""

import os

import torch
from torch import nn

from .jobs import LR

_DEVICE = "cuda" if os.environ.get("MULTIQUANT_DEVICE") == "gpu" else "cpu"


class _Float:
    def conv(self, *args, is_end, **kwargs):
        return nn.Conv2d(*args, **kwargs)

    def linear(self, *args, is_end):
        return nn.Linear(*args)

    def relu(self):
        return nn.ReLU(inplace=True)

    def finish(self, layers):
        return nn.Sequential(*layers)


class _TorchAo(_Float):
    def finish(self, layers):
        from torch.ao import quantization

        model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
        ends = [index for index, layer in enumerate(model) if isinstance(layer, nn.ReLU)]
        sizes = [3 if isinstance(model[end - 1], nn.BatchNorm2d) else 2 for end in ends]
        groups = [[str(end - back) for back in reversed(range(size))] for end, size in zip(ends, sizes, strict=True)]
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(quantization.fuse_modules_qat(model, groups))


class _Brevitas:
    def __init__(self, bits):
        import brevitas.nn
        import brevitas.quant

        self._bits, self._nn, self._weights = bits, brevitas.nn, brevitas.quant.Int8WeightPerChannelFloat

    def _options(self, is_end):
        return {"weight_quant": self._weights, "weight_bit_width": 8 if is_end else self._bits}

    def conv(self, *args, is_end, **kwargs):
        return self._nn.QuantConv2d(*args, **kwargs, **self._options(is_end))

    def linear(self, *args, is_end):
        return self._nn.QuantLinear(*args, **self._options(is_end))

    def relu(self):
        return self._nn.QuantReLU(bit_width=self._bits)

    def finish(self, layers):
        return nn.Sequential(self._nn.QuantIdentity(bit_width=8), *layers)


def build(job):
    maker = (
        _Brevitas(int(job.setting))
        if job.library == "brevitas"
        else _TorchAo()
        if job.library == "torch.ao"
        else _Float()
    )
    made, is_first = [], True
    for kind, *sizes in job.layers:
        if kind == "conv":
            inputs, outputs, size, stride, groups = sizes
            conv = maker.conv(inputs, outputs, size, stride, size // 2, groups=groups, bias=False, is_end=is_first)
            made += [conv, nn.BatchNorm2d(outputs), maker.relu()]
        elif kind == "dense":
            made += [maker.linear(*sizes, is_end=is_first), maker.relu()]
        elif kind == "head":
            made.append(maker.linear(*sizes, is_end=True))
        else:
            made += [nn.AdaptiveAvgPool2d(1)] * (kind == "pool") + [nn.Flatten()]
        is_first &= kind == "flatten"
    return maker.finish(made).to(_DEVICE, memory_format=torch.channels_last)


def _images(x):
    return torch.from_numpy(x).to(_DEVICE).permute(0, 3, 1, 2)


def train(job, x, y, tick):
    torch.manual_seed(job.seed)
    model = build(job)
    optimizer = torch.optim.Adam(model.parameters(), LR, fused=True)
    for images, labels, rate in job.batches(x, y):
        tick()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(_images(images)), torch.from_numpy(labels).to(_DEVICE))
        loss.backward()
        optimizer.step()
        loss.item()
    model.eval()
    if job.library == "torch.ao":
        model.apply(torch.ao.quantization.disable_observer)
    return {job.setting: torch.no_grad()(lambda images: model(_images(images)).numpy(force=True))}
