import multiquant as mq
from multiquant import nn

mq.seed(0)
(x, y), (x_test, y_test) = mq.datasets.digits()  # x is (samples, 8, 8, 1) in 0..1

net = nn.Sequential(
    nn.Conv2d(1, 8, 3, stride=2, padding="same"), nn.BatchNorm(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)
)
mq.fit(net, (x, y), epochs=4, lr=0.02)

config = mq.Config(weights="int4/channel", activations="uint4")
q = mq.quantize(net, config, example=x[:1])
mq.calibrate(q, x[:256])
print(mq.summary(q), mq.evaluate(q, (x_test, y_test)))

report = mq.compare(net, q, x[:256])
report.save("report.html")

config = mq.Config(weights="int4/channel", activations="uint4", overrides=report.overrides)
q = mq.calibrate(mq.quantize(net, config, example=x[:1]), x[:256])
mq.fit(q, (x, y), epochs=2, lr=2e-3)
assert mq.evaluate(q, (x_test, y_test))["accuracy"] > 0.9

mq.save(q, "net.safetensors")
print(mq.export(q, "net.onnx", check=x_test))
print(mq.export(q, "net.tflite", check=x_test, io="int8"))
