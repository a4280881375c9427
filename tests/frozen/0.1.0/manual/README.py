import multiquant as mq
from multiquant import nn, ops


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 16, 3, padding="same", bias=False)
        self.bn = nn.BatchNorm(16)
        self.head = nn.Linear(16 * 8 * 8, 10)

    def forward(self, x):
        return self.head(ops.flatten(ops.relu(self.bn(self.conv(x)))))


(x, y), (x_test, y_test) = mq.datasets.digits()
q = mq.quantize(Net(), mq.Config(weights="int4/channel", activations="uint8"), example=x[:1])
mq.fit(q, (x, y), epochs=10, lr=5e-3)
print(mq.summary(q), mq.evaluate(q, (x_test, y_test))["accuracy"])
mq.save(q, "net.safetensors")  # mq.load reads it on any backend, without Net's source
print(mq.export(q, "net.onnx", check=x_test))  # or net.tflite; run on the real runtime first
