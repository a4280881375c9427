import multiquant as mq
from multiquant import nn, ops


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding="same"), nn.BatchNorm(8), nn.ReLU())
        self.mix = nn.Conv2d(8, 8, 3, padding="same", groups=8)
        self.head = nn.Linear(8 * 8 * 8, 10)

    def forward(self, x):
        h = self.stem(x)
        return self.head(ops.flatten(ops.relu(self.mix(h) + h)))


(x, y), _ = mq.datasets.digits()
config = mq.Config("int4/channel", "uint4", overrides={"stem": {"weights": "int8/channel"}, "mix": "float"})
q = mq.calibrate(mq.quantize(Net(), config, example=x[:1]), x[:256])
print(mq.summary(q))
assert [row["name"] for row in mq.summary(q).rows] == ["input", "stem.0", "mix", "add", "flatten", "head"]
