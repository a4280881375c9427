import multiquant as mq
from multiquant import nn

(x, y), _ = mq.datasets.digits()
net = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
mq.fit(net, (x, y), epochs=2, lr=0.02)
config = mq.Config(overrides={"1": {"weights": "int2/channel"}})
q = mq.calibrate(mq.quantize(net, config, example=x[:1]), x[:256])

report = mq.compare(net, q, x[:256])
print(report)
report.save("report.html")
assert report.rows[0]["name"] == "1" and report.overrides["1"]["weights"] == "int8/channel"

mq.fit(q, (x, y), log_dir="logs")  # tensorboard --logdir logs

mq.profile(q, x[:256], "trace.json")
