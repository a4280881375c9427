import multiquant as mq
from multiquant import nn, workers

train, test = mq.datasets.digits()
q = mq.quantize(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), example=train[0][:1])
history = mq.fit(q, train, batch_size=256 // workers.count(), validation=test, checkpoint="run.safetensors")
if workers.index() == 0:
    print(history)
    mq.save(q, "model.safetensors")
