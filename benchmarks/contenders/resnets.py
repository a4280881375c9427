"""ResNet-18 and ResNet-50 in plain torch layers, with each BatchNorm folded into its convolution."""

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


class _Block(nn.Module):
    def __init__(self, inputs, outputs, stride, is_bottleneck):
        super().__init__()
        if is_bottleneck:
            width = outputs // 4
            layers = [nn.Conv2d(inputs, width, 1), nn.ReLU(), nn.Conv2d(width, width, 3, stride, 1)]
            self.body = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(width, outputs, 1))
        else:
            layers = [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, 1, 1)]
            self.body = nn.Sequential(*layers)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        # The skip runs first so that Brevitas can round it in the same pass as the body's first layer.
        return (self.skip(x) + self.body(x)).relu()


def resnet(name):
    """The net, which gives logits. Its weights mean nothing until a state is loaded."""
    net, inputs, is_bottleneck = nn.Sequential(), 64, name == "resnet50"
    net.stem, net.relu, net.maxpool = nn.Conv2d(3, inputs, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for stage, count in enumerate(_BLOCKS[name]):
        outputs = (256 if is_bottleneck else 64) * 2**stage
        first = _Block(inputs, outputs, 2 if stage else 1, is_bottleneck)
        others = [_Block(outputs, outputs, 1, is_bottleneck) for _ in range(count - 1)]
        net.add_module(f"stage{stage + 1}", nn.Sequential(first, *others))
        inputs = outputs
    net.pool, net.flatten, net.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
    return net.eval()


def _named(model, kind):
    return [(path, layer) for path, layer in model.named_modules() if isinstance(layer, kind)]


def folded_state(name, pretrained_model):
    """The state dict for `resnet(name)`, from the model that calibration.py loads."""
    pairs = zip(_named(pretrained_model, nn.Conv2d), _named(pretrained_model, nn.BatchNorm2d), strict=True)
    bodies, skips = [], []
    for (path, conv), (_, norm) in pairs:  # timm lists a block's skip last, and transformers lists it first
        (skips if "downsample" in path or "shortcut" in path else bodies).append(fuse_conv_bn_eval(conv, norm))
    net = resnet(name)
    for path, conv in _named(net, nn.Conv2d):
        conv.load_state_dict((skips if path.endswith("skip") else bodies).pop(0).state_dict())
    [(_, classifier)] = _named(pretrained_model, nn.Linear)
    net.fc.load_state_dict(classifier.state_dict())
    return net.state_dict()
