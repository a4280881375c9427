import multiquant as mq
from multiquant import nn

(x, y), (x_test, _) = mq.datasets.digits()
net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm(8), nn.ReLU(), nn.GlobalAvgPool(), nn.Linear(8, 10))
q = mq.calibrate(mq.quantize(net, example=x[:1]), x[:256])

print(mq.export(q, "net.onnx", shapes={"input": (1, None, None, 1)}))
report = mq.export(q, "net.tflite", check=x_test, io="int8")
assert report.agrees and report.inputs[0].dtype == "int8"
