import numpy as np

import multiquant as mq
from multiquant import nn, ops

layer = nn.Linear(64, 10, weight_quant="int4/channel", input_quant="uint8")

quantizer = nn.Quantizer("uint2/minmax")
y = quantizer(np.array([-1.0, 0.3, 0.6, 2.0]))  # in training mode: update the range, then quantize
assert mq.to_numpy(y).tolist() == [-1, 0, 1, 2]
assert (quantizer.range, quantizer.scale, quantizer.zero_point) == ((-1, 2), 1, 1)

class Clipped(nn.Module):
    def __init__(self, bits):
        super().__init__()
        self.steps = 2**bits - 1
        self.level = nn.Parameter(4.0)

    def forward(self, x):
        x = ops.clip(x, 0.0, self.level)  # what is clipped gives `level` its gradient
        scale = self.level / self.steps
        return ops.straight_through(ops.round(x / scale) * scale, x)


(x, y), test = mq.datasets.digits()
net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
q = mq.quantize(net, mq.Config(overrides={"1": {"activations": Clipped(bits=3)}}), example=x[:1])

optimizer = mq.optim.Adam(q, lr=0.01)
loss_and_grads = mq.value_and_grad(lambda x, y: ops.cross_entropy(q(x), y), wrt=q)
for step in range(100):
    batch = np.arange(step * 128, (step + 1) * 128) % len(x)
    loss, grads = loss_and_grads(x[batch], y[batch])
    optimizer.step(grads)

assert mq.state_dict(q)["1.output_quant.level"] != 4
assert mq.evaluate(q, test)["accuracy"] > 0.9
