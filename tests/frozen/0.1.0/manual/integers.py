import numpy as np

import multiquant as mq
from multiquant import nn
from multiquant.fixedpoint import recording

(x, y), (x_test, _) = mq.datasets.digits()
net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
q = mq.calibrate(mq.quantize(net, example=x[:1]), x[:256])

m = mq.convert(q)
assert np.array_equal(m(x_test), mq.predict(q, x_test))  # floats in and out

start = m.inputs[0]
codes = np.rint(x_test[:2] / start.scale).astype(int) + start.zero_point
with recording(True):
    scores = m.run(codes)  # integers in and out
assert scores.dtype == np.uint8 and m.records["4"]["accumulator"].dtype == np.int32
