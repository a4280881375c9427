"""What each of two workers runs for test_workers.py: `job.py first` ends by being killed, and `job.py again` resumes.

It only records what happens, in STAGE-INDEX.pickle. The tests judge it.
"""

import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
from own_loops import own_loop

import multiquant as mq
from multiquant import nn, ops, workers
from multiquant.nn import range_sync

ME, STAGE = workers.index(), sys.argv[1]
FOUND = {"place": (ME, workers.count())}


def record(function):
    start = time.process_time()
    FOUND[function.__name__] = function()
    print(function.__name__, f"{time.process_time() - start:.1f} s of CPU", flush=True)
    Path(f"{STAGE}-{ME}.pickle").write_bytes(pickle.dumps(FOUND))


def samples(count, features=4):
    x = np.random.default_rng(count).normal(size=(count, features)).astype(np.float32)
    return x, (x[:, 0] > 0).astype(np.int64)


def eager(outputs, labels):
    """A loss that reads a value, which spares TensorFlow the time to build a graph."""
    mq.to_numpy(labels)
    return ops.cross_entropy(outputs, labels)


def outcome(call):
    try:
        return call()
    except (mq.Error, KeyboardInterrupt, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"


def every_rule():
    mq.seed(1)
    specs = ["uint8", "int8/channel/minmax", "uint8/percentile(90)", "uint8/dynamic", "uint4/channel", "binary/ema"]
    return nn.Sequential(
        nn.Linear(4, 4, weight_quant="int8/channel"),
        *[nn.Quantizer(spec, channels=4) for spec in specs],
        nn.Linear(4, 2, input_quant="int8/last"),
    )


def doubled_batch():
    x, y = samples(13)  # 8 for one worker, and 5 for the other
    together, alone = every_rule(), every_rule()
    history = mq.fit(together, (x, y), batch_size=8, optimizer="sgd", lr=0.1)
    with range_sync.synced_among(1):
        loss, grads = mq.value_and_grad(lambda x, y: ops.cross_entropy(alone(x), y), wrt=alone)(x, y)
    mq.optim.SGD(alone, 0.1).step(grads)
    return mq.state_dict(together), mq.state_dict(alone), history["loss"], mq.to_numpy(loss)


def sharding():
    def seen(data, **options):
        model, steps = nn.Linear(1, 1), []

        def loss(outputs, labels):
            values = mq.to_numpy(labels)[:, 0].astype(int).tolist()
            if model.training:
                steps.append(values)
            return ops.mean(outputs) * 0.0 + ops.mean(labels)

        return steps, mq.fit(model, data, loss=loss, **options)

    rows = np.arange(11, dtype=np.float32)[:, None]
    batches = [(rows[start : start + 4],) * 2 for start in (0, 4, 8)]
    found = {
        "arrays": seen((rows, rows), batch_size=2, validation=(rows[:5], rows[:5])),
        "loader": seen(batches, validation=batches[:1]),
        "own shards": seen(batches[2:] if ME == 0 else batches[:2], validation=batches if ME == 1 else None),
    }
    if mq.backend() == "torch":
        from torch.utils.data import DataLoader, DistributedSampler

        pairs = list(zip(rows, rows, strict=True))
        found["shuffling"] = seen(DataLoader(pairs, 2, shuffle=True))
        found["sampler"] = seen(DataLoader(pairs[:10], 5, sampler=DistributedSampler(pairs[:10])), epochs=2)
    return found


def batch_norm():
    x = np.arange(12, dtype=np.float32).reshape(6, 2) ** 2
    model = nn.BatchNorm(2, momentum=0.5)
    mq.fit(model, [(x[:4], np.zeros(4, int)), (x[4:], np.zeros(2, int))], loss=eager)
    return mq.state_dict(model)


def sequences_of_two_lengths():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.round, self.head = nn.Quantizer("uint8/minmax"), nn.Linear(1, 2)

        def forward(self, x):
            return self.head(sum([self.round(x[:, step]) for step in range(x.shape[1])]))

    model, labels = Reader(), np.zeros(2, int)
    mq.fit(model, [(np.full((2, 2, 1), -1.0), labels), (np.full((2, 3, 1), 5.0), labels)], loss=eager)
    return mq.state_dict(model)


def one_worker_acts():
    data, found = samples(8), {}
    model = nn.Sequential(nn.Linear(4, 2), nn.Quantizer("uint8"))
    if ME == 0:
        model(data[0])
        mq.calibrate(model, data[0] * 100)
    else:
        mq.predict(mq.calibrate(model, data[0]), data[0])
        mq.save(model, "by-one.safetensors")
    optimizer = mq.optim.SGD(model, 0.1)
    found["calibrated"] = mq.state_dict(model)

    def callback(history):
        if ME == 0:
            optimizer.lr /= 2
            mq.freeze(model, "0")
        return ME == 1 and len(history["loss"]) == 2

    def fit(data, **options):
        return outcome(lambda: mq.fit(model, data, **{"batch_size": 2, "loss": eager} | options))

    history = fit(data, epochs=5, optimizer=optimizer, callback=callback)
    found["callback"] = history, optimizer.lr, list(mq.parameters(model)), mq.state_dict(model)
    mq.save(model, "by-all.safetensors")
    mq.unfreeze(model)
    before = mq.state_dict(model)["0.weight"]
    found["nan"] = fit((data[0] * (np.nan if ME else 1), data[1])), before, mq.state_dict(model)["0.weight"]
    found["labels"] = fit((data[0], data[1] + 7 * ME), loss=None)
    found["epochs"] = fit(data, epochs=1 + ME)
    found["raises"] = fit(data, callback=lambda history: 1 / ME and None)

    def interrupt(progress):
        if ME == 1 and progress == 0:
            signal.raise_signal(signal.SIGINT)
        return 1.0

    found["interrupt"] = fit(data, schedule=interrupt, checkpoint=f"interrupted-{ME}")
    found["steps left"] = []
    fit(data, schedule=lambda progress: found["steps left"].append(progress) or 1.0, checkpoint=f"interrupted-{ME}")
    return found


def inputs_by_name():
    """The gradient is the mean of sqrt(|a - b|) / 2, or NaN if that is 0 for some sample."""

    class Roots(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.total = nn.Parameter(1.0), nn.Buffer(np.float32(0))

        def forward(self, a, b, note):
            if self.training:
                self.assign("total", self.total + ops.mean(a))
            return ops.sqrt(ops.abs(self.w * (a - b)))

    def fit(*values):
        batches = [({"b": np.ones((1, 1)), "a": np.full((1, 1), a), "note": "text"}, np.zeros(1)) for a in values]
        options = {"optimizer": "sgd", "lr": 0.25, "loss": lambda y, _: ops.mean(y), "validation": batches}
        return outcome(lambda: mq.fit(model, batches, **options)), mq.state_dict(model)

    model = Roots()
    return fit(5.0, 17.0), fit(5.0, 1.0)


def own_loops():
    def build():
        mq.seed(0)
        return nn.Sequential(nn.Quantizer("uint8"), nn.Quantizer(rule), nn.Linear(1, 2))

    x = np.linspace(0, 5 if ME else 1, 8, dtype=np.float32)[:, None]
    found = {}
    for compiled in (False, True):
        # mindspore.jit takes half a minute over a rule that measures once.
        rule = "uint8/minmax" if compiled and mq.backend() == "mindspore" else "uint8/percentile"
        model = own_loop(build, mq.tensor(x), 3, compiled)
        mq.save(model, f"own-{compiled}-{ME}.safetensors")
        found[compiled] = mq.state_dict(model), mq.predict(model, np.linspace(0, 5, 9)[:, None])
        if not compiled:
            mq.fit(model, (x, np.zeros(8, int)), optimizer="sgd", loss=eager)
            found["fit"] = mq.state_dict(model)
    return found


def long_run(checkpoint, schedule=lambda progress: 1.0, seed=None, callback=None):
    """Five batches in an epoch, so that one worker has none at its last step."""
    mq.seed(ME if seed is None else seed)
    x, y = samples(20)
    net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm(6), nn.ReLU(), nn.Dropout(0.2), nn.Linear(6, 2))
    q = mq.quantize(net, mq.Config("int8/channel/stochastic", delay=2), example=x)
    options = {"batch_size": 4, "lr": 0.02, "schedule": schedule, "loss": eager, "validation": samples(10)}
    history = mq.fit(q, (x, y), epochs=2, checkpoint=f"{checkpoint}-{ME}", callback=callback, **options)
    return history, mq.state_dict(q), mq.evaluate(q, samples(10))


def unbroken():
    def keep_first_epoch(history):
        if ME == 0 and len(history["loss"]) == 1:
            shutil.copy("unbroken-0", "halfway")
            shutil.copy("unbroken-0", "copy-0")

    return long_run("unbroken", callback=keep_first_epoch)


def resumed():
    progress, checkpoint = [], "copy" if STAGE == "first" else "killed"
    return long_run(checkpoint, lambda done: progress.append(done) or 1.0, seed=7 + ME), progress


def die(progress):
    if ME == 1 and progress > 0.6:
        Path("killed-at").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return 1.0


if STAGE == "first":
    for scenario in (doubled_batch, sharding, batch_norm, sequences_of_two_lengths, one_worker_acts):
        record(scenario)
    for scenario in (inputs_by_name, own_loops, unbroken, resumed):
        record(scenario)
    long_run("killed", die)
else:
    record(resumed)
