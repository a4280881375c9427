"""Each framework's own data-parallel loop, as its users write it. They take SGD steps on one batch."""

import functools

import multiquant as mq
from multiquant import ops


def torch_loop(build, x, steps, compiled):
    import torch

    model = build()
    # Dynamo and AOTAutograd are what has to understand the collectives. Inductor would only add time.
    inner = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    wrapped = torch.nn.parallel.DistributedDataParallel(inner)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        ops.mean(wrapped(x)).backward()
        optimizer.step()
    return model


@functools.cache
def tensorflow_strategy():
    import tensorflow as tf

    return tf.distribute.MultiWorkerMirroredStrategy()


def tensorflow_loop(build, x, steps, compiled):
    import keras
    import tensorflow as tf

    strategy = tensorflow_strategy()
    with strategy.scope():
        model, optimizer = build(), keras.optimizers.SGD(0.01)
        optimizer.build(model.trainable_variables)

    def step():
        with tf.GradientTape() as tape:
            loss = ops.mean(model(x)) / strategy.num_replicas_in_sync
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    def run():
        strategy.run(step)

    run = tf.function(run, autograph=False) if compiled else run
    for _ in range(steps):
        run()
    return model


def mindspore_loop(build, x, steps, compiled):
    import mindspore as ms

    ms.communication.init("mccl")
    model = build()

    def loss(x):
        return ops.mean(model(x))

    loss = ms.jit(loss) if compiled else loss
    optimizer = mq.optim.SGD(model, 0.01)
    parameters = mq.parameters(model)
    for _ in range(steps):
        grads = ms.value_and_grad(loss, None, list(parameters.values()))(x)[1]
        optimizer.step({name: ms.ops.AllReduce()(grad) / 2 for name, grad in zip(parameters, grads, strict=True)})
    if ms.communication.get_rank() == 1:
        model.eval()
        loss(x)  # alone, so it must not wait for the other
    return model


own_loop = globals()[f"{mq.backend()}_loop"]
