import numpy as np

import multiquant as mq
from multiquant import fixedpoint as fx
from multiquant import nn


class Dense(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(np.zeros(2))
        self.weight_codes, self.bias_codes = fx.WeightQuantizer(4), fx.AlignedWeightQuantizer(8)
        self.narrow, self.floats = fx.OutputQuantizer(8), fx.Dequantizer()

    def forward(self, x):
        x = fx.FixedPoint.quantize(x, 7, 5)
        total = x.promote(24) @ self.weight_codes(self.weight)
        total = total + self.bias_codes(self.bias, total)
        return self.floats(self.narrow(total))


layer = Dense([[0.7, -0.1], [-0.32, 0.35]])
mq.calibrate(layer, np.array([[3, -1], [0.5, 2]]))
fx.record_quantization_variables(layer)
assert mq.to_numpy(layer.weight_codes.qweights.value.values).tolist() == [[7, -2], [-3, 7]]
assert mq.to_numpy(layer.narrow.frac_bits) == 5

a = fx.FixedPoint([5, -5, 100, -128], 7, 2)
assert a.to_float().tolist() == [1.25, -1.25, 25, -32]
assert (a + a).values.tolist() == [10, -10, 127, -128]
assert (a.promote(8) + a).values.tolist() == [10, -10, 200, -256]
coarse, shift = a.downscale(1)
assert (coarse.values.tolist(), shift) == ([3, -2, 50, -64], -1)

tap = fx.TensorRecorder("hidden")
with fx.recording(True):
    tap(np.array([1.0, 2.0]))
tap(np.array([3.0, 4.0]))
assert mq.to_numpy(tap.value).tolist() == [1, 2]
