"""Train one network on the digits under five low-bit schemes. MULTIQUANT_BACKEND chooses the framework."""

import multiquant as mq
from multiquant import nn

CONFIGS = {
    "binary weights": mq.Config("binary/channel", "uint8"),
    "ternary weights": mq.Config("ternary/channel", "uint8"),
    "DoReFa, 2 bits": mq.Config("dorefa2", "dorefa2", overrides={"head": {"weights": "int8/channel"}}),
    "stochastic, 4 bits": mq.Config("int4/channel/last/stochastic", "uint4/ema/stochastic"),
    "LSQ, 2 bits": mq.Config("int2/channel/learned", "uint2/learned"),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding="same", bias=False),
            nn.BatchNorm(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding="same", bias=False),
            nn.BatchNorm(32),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.head = nn.Linear(4 * 4 * 32, 10)

    def forward(self, x):
        return self.head(self.body(x))


train, test = mq.datasets.digits()
for name, config in CONFIGS.items():
    mq.seed(0)
    model = mq.quantize(Net(), config, example=train[0][:1])
    mq.fit(model, train, epochs=10, lr=6e-3)
    print(f"{name:20}{mq.evaluate(model, test)['accuracy']:.4f}")
