"""Calibration on pretrained models: each observer's accuracy, and whether `calibrate` warns when it should.

    python benchmarks/calibration.py rules DATA [MODEL ...]      accuracy by the activations' observer, at 8 bits
    python benchmarks/calibration.py warnings DATA [MODEL ...]   the warning and its cost, for sound and broken configs

DATA is a folder with these files. docs/benchmarks.md says where they come from.

    imagenet/NNN.jpg      photographs of 256x256, named by their ImageNet class
    tiny/NAME.keras       the MLPerf Tiny models kws, resnet8, vww and anomaly
    tiny/NAME.npz         `x` and, for kws and cifar, `y`; and `x` for anomaly

It needs pillow and transformers, and downloads the ImageNet models from Hugging Face.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from reference import on, show

import multiquant as mq

TINY, IMAGENET = ("kws", "resnet8", "vww", "anomaly"), ("resnet18", "resnet50", "vit")
RULES = ("minmax", "percentile(99.999)", "percentile(99.99)", "mse")
CALIBRATION, BATCH = 128, 16


def photographs(data):
    from PIL import Image

    paths = sorted((data / "imagenet").glob("*.jpg"))
    images = np.stack([np.asarray(Image.open(path).convert("RGB"))[16:240, 16:240] for path in paths])
    return images.astype(np.float32).transpose(0, 3, 1, 2) / 255, np.array([int(path.stem) for path in paths])


def resnet18():
    """timm's weights in plain torch layers."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
            self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
            skip = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] * (stride > 1)
            self.downsample = nn.Sequential(*skip)

        def forward(self, x):
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    net = nn.Sequential()
    net.conv1, net.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    net.relu, net.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        first = Block(max(width // 2, 64), width, min(stage, 2))
        net.add_module(f"layer{stage}", nn.Sequential(first, Block(width, width, 1)))
    net.pool, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net.eval()


def imagenet_case(name, data):
    x, y = photographs(data)
    mean, deviation = (0.5, 0.5) if name == "vit" else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    x = ((x - np.reshape(mean, (-1, 1, 1))) / np.reshape(deviation, (-1, 1, 1))).astype(np.float32)
    if name == "resnet18":
        return resnet18(), x, y
    from transformers import AutoModelForImageClassification

    source = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}[name]
    return AutoModelForImageClassification.from_pretrained(source), x, y


def tiny_case(name, data):
    mq.tensor(0)  # so that the library sets Keras up
    import keras

    arrays = np.load(data / "tiny" / f"{'cifar' if name in ('resnet8', 'vww') else name}.npz")
    x, y = arrays["x"][:1000].astype(np.float32), arrays["y"][:1000] if name in ("kws", "resnet8") else None
    if name == "vww":  # its own data is not small, so it gets enlarged CIFAR images
        x = np.asarray(keras.ops.image.resize(x, (96, 96))) / 255
    return keras.saving.load_model(data / "tiny" / f"{name}.keras", compile=False), x, y


def case(name, data):
    """The model, calibration inputs spread over the data, and the other inputs with their labels or None."""
    model, x, y = (tiny_case if name in TINY else imagenet_case)(name, data)
    is_test = np.ones(len(x), bool)
    is_test[np.arange(CALIBRATION) * len(x) // CALIBRATION] = False
    return model, x[~is_test], x[is_test], None if y is None else y[is_test].ravel()


def scores(model, x):
    outputs = mq.predict(model, x, batch_size=BATCH)
    return outputs["logits"] if isinstance(outputs, dict) else outputs


def quality(name, found, expected, labels):
    text = f"SQNR {10 * np.log10(np.sum(expected**2.0) / np.sum((found - expected) ** 2.0)):5.1f} dB"
    if name != "anomaly":
        text += f", agreement {np.mean(found.argmax(1) == expected.argmax(1)):6.1%}"
    if labels is not None:
        text += f", top-1 {np.mean(found.argmax(1) == labels):.1%} (float {np.mean(expected.argmax(1) == labels):.1%})"
    return text


def rules(name, data, most):
    model, calibration, x, y = case(name, data)
    x, y = x[:most], None if y is None else y[:most]
    expected, lines = scores(model, x), []
    for rule in RULES:
        q = mq.quantize(model, mq.Config(activations=f"uint8/{rule}"), example=x[:1])
        mq.calibrate(q, calibration, batch_size=BATCH)
        lines.append((f"{name:10}{rule:20}{quality(name, scores(q, x), expected, y)}", True))
    return lines


def warned(name, data, most):
    from multiquant.inference.predict import evaluating, native
    from multiquant.ptq.ranges import measure_ranges
    from multiquant.ptq.verdict import judge

    model, calibration, x, y = case(name, data)
    x, y = x[:most], None if y is None else y[:most]
    expected, lines = scores(model, x), []
    for weights in ("int8/channel", "int4/channel/last")[: 1 if name == "vit" else 2]:
        q = mq.quantize(model, mq.Config(weights), example=x[:1])
        batches = [((calibration[at : at + BATCH],), None) for at in range(0, CALIBRATION, BATCH)]
        measure_ranges(q, batches[:1])  # the first call loads kernels
        start = time.process_time()
        measure_ranges(q, batches)
        middle = time.process_time()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mq.AccuracyWarning)
            mq.calibrate(q, calibration, batch_size=BATCH)
            cost, found = (time.process_time() - middle) / (middle - start), scores(q, x)
        with evaluating(q):
            error = judge(q, native(q, (x[:BATCH],))).noise._sums["output", ""].of_spread
        messages = [str(item.message) for item in caught if item.category is mq.AccuracyWarning]
        text = f"{name:10}{weights:20}error {error:4.0%}, {quality(name, found, expected, y)}, time {cost:.2f}x"
        is_sound = weights == "int8/channel" and name != "vit"
        lines.append(("\n    ".join([text, *messages]), not (is_sound and messages)))
    return lines


def main():
    runs = {"rules": rules, "warnings": warned}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(TINY + IMAGENET)}")
    parser.add_argument("--samples", type=int, default=1000, help="the most to test on")
    args = parser.parse_args()
    if unknown := set(args.models) - {*TINY, *IMAGENET}:
        parser.error(f"there is no model {unknown.pop()!r}")
    names = args.models or (*TINY, *IMAGENET[: 2 if args.run == "rules" else 3])
    backends = {name: "tensorflow" if name in TINY else "torch" for name in names}
    return show(line for name in names for line in on(backends[name], runs[args.run], name, args.data, args.samples))


if __name__ == "__main__":
    sys.exit(main())
