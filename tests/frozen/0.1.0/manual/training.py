import multiquant as mq
from multiquant import nn, ops

mq.seed(0)
train, test = mq.datasets.digits()
net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
mq.fit(net, train, epochs=8, lr=0.02)  # in float

q = mq.quantize(net, example=train[0][:1])
mq.calibrate(q, train[0][:512])  # often enough by itself at 8 bits
history = mq.fit(q, train, epochs=2, lr=1e-3, validation=test)
assert history["val_accuracy"][-1] > 0.9
assert mq.predict(q, test[0]).shape == (360, 10)

mq.fit(q, train, epochs=3, checkpoint="run.safetensors", callback=lambda history: True)  # stops after one
history = mq.fit(q, train, epochs=3, checkpoint="run.safetensors")
assert len(history["loss"]) == 3

mq.freeze(q, "1")
assert list(mq.parameters(q)) == ["3.weight", "3.bias"]
mq.unfreeze(q)

optimizer = mq.optim.SGD(q, lr=1e-3, momentum=0.9)
loss, grads = mq.value_and_grad(lambda x, y: ops.cross_entropy(q(x), y), wrt=q)(*train)
optimizer.step(grads)
optimizer.lr = 1e-4

x, y = mq.tensor(train[0]), mq.tensor(train[1])

if mq.backend() == "torch":
    import torch

    optimizer = torch.optim.Adam(q.parameters())
    torch.nn.functional.cross_entropy(q(x), y).backward()
    optimizer.step()

if mq.backend() == "tensorflow":
    import keras

    inputs = keras.Input((8, 8, 1))
    outer = keras.Model(inputs, q(inputs))
    outer.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    outer.fit(x, y, verbose=0)

if mq.backend() == "mindspore":
    import mindspore

    optimizer = mindspore.nn.Adam(q.trainable_params())
    with_grads = mindspore.value_and_grad(lambda x, y: ops.cross_entropy(q(x), y), None, optimizer.parameters)
    optimizer(with_grads(x, y)[1])
