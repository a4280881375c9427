import numpy as np

import multiquant as mq
from multiquant import nn, ops


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 16)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        outputs, (h, c) = self.lstm(x)
        return self.head(h)


x = mq.datasets.digits()[0][0][:64, :, :, 0]  # each image as 8 rows
q = mq.calibrate(mq.quantize(Reader(), example=x[:1]), x)
assert mq.predict(q, x[:, :5]).shape == (64, 10)  # any length

class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8 + 16, 16)
        self.head = nn.Linear(16, 10)

    def forward(self, row, h):
        h = ops.tanh(self.mix(ops.concat([row, h])))
        return self.head(h), h


h = np.zeros((64, 16))
q = mq.quantize(Step(), example=(x[:1, 0], h[:1]), state={"input_1": "output_1"})
for step in range(8):
    scores, h = q(x[:, step], h)
