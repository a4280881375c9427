"""The integer program on the reference net, over Fashion-MNIST's 10,000 test images.

    python benchmarks/integers.py exact FOLDER   eval mode against mq.convert, on every backend
    python benchmarks/integers.py speed FOLDER   predict against the float simulation; the interpreter against float

FOLDER keeps the trained nets, which are made if it lacks them. Exits with 1 if a target is missed.
"""

import functools
import sys
import tracemalloc

import numpy as np
from reference import FRAMEWORKS, checkpoint, main, medians, on, reference_net

import multiquant as mq

MOST_ACCURACY_GAP, MOST_PREDICT_RATIO, MOST_INTERPRETER_RATIO = 0.1, 1.5, 3.0


def simulation(model):
    """A model whose eval mode is the float simulation, as it is inside a compiled graph."""
    from multiquant.simulate.graph_model import simulate

    class Simulation(mq.nn.Module):
        def forward(self, x):
            return simulate(self.model, [x])[0]

    wrapper = Simulation()
    wrapper.model = model
    return wrapper


def outputs(path, data, how):
    x, model = mq.datasets.fashion_mnist(data)[1][0], mq.load(path)
    return mq.convert(model)(x) if how == "convert" else mq.predict(simulation(model) if how == "float" else model, x)


def all_outputs(jobs):
    return [outputs(*job) for job in jobs]


def exact(args):
    labels = mq.datasets.fashion_mnist(args.data)[1][1]
    paths = [checkpoint(args.folder, name, bits, data=args.data) for name in FRAMEWORKS for bits in (8, 4, 2)]

    def by(backend, how):
        return on(backend, all_outputs, [(path, args.data, how) for path in paths])

    programs, simulated = by("numpy", "convert"), by("torch", "float")
    evals = [by(backend, "predict") for backend in (*FRAMEWORKS, "numpy")]
    for path, program, near, *results in zip(paths, programs, simulated, *evals, strict=True):
        differing = sum(int((y.view(np.uint32) != program.view(np.uint32)).sum()) for y in results)
        accuracy, before = (100 * np.mean(y.argmax(1) == labels) for y in (program, near))
        line = f"{path.stem}: {differing} outputs differ on 4 backends; {accuracy:.2f}%, simulated {before:.2f}%"
        yield line, differing == 0 and abs(accuracy - before) <= MOST_ACCURACY_GAP


def time_predict(path, data):
    x, model = mq.datasets.fashion_mnist(data)[1][0][:2560], mq.load(path)
    return medians([functools.partial(mq.predict, m, x) for m in (model, simulation(model))], rounds=5)


def time_interpreter(path, data):
    x, program, peaks = mq.datasets.fashion_mnist(data)[1][0], mq.convert(mq.load(path)), []
    for count in (1000, len(x)):
        tracemalloc.start()
        result = program(x[:count])
        peaks.append((tracemalloc.get_traced_memory()[1] - result.nbytes) / 2**20)
        tracemalloc.stop()
    return *medians([functools.partial(program, x), functools.partial(mq.predict, reference_net(), x)], 3), *peaks


def speed(args):
    path = checkpoint(args.folder, "torch", 8, data=args.data)
    for backend in (*FRAMEWORKS, "numpy"):
        ours, simulated = on(backend, time_predict, path, args.data)
        yield (
            f"{backend}: predict takes {ours / simulated:.2f} of the simulation",
            ours <= MOST_PREDICT_RATIO * simulated,
        )
    ours, plain, few, many = on("numpy", time_interpreter, path, args.data)
    yield f"the interpreter takes {ours:.2f} s, {ours / plain:.2f} of float", ours <= MOST_INTERPRETER_RATIO * plain
    yield f"beside its result it needs {few:.1f} MiB for 1,000 images, {many:.1f} for 10,000", many <= 1.1 * few


if __name__ == "__main__":
    sys.exit(main(__doc__, exact, speed))
