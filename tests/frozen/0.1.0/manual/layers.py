import multiquant as mq
from multiquant import nn

(x, y), (x_test, y_test) = mq.datasets.digits()


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


config = mq.Config(weights="int4/group16", activations="uint8", overrides={"3": {"weights": "int8/channel"}})
q = mq.calibrate(mq.quantize_layers(build(), config), x[:64])
print(mq.summary(q))

mq.save(q, "net.safetensors")
twin = mq.load("net.safetensors", into=mq.quantize_layers(build(), config))
assert (mq.predict(twin, x_test) == mq.predict(q, x_test)).all()
