"""Several threads using one model, or models with a part in common."""

import copy
import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same_state, calibrated, model, random, refused, span, with_state
from native_layers import dense

import multiquant as mq
from multiquant import nn
from multiquant.inference.predict import evaluating
from multiquant.nn import turns

host = pytest.mark.only("numpy")
PATIENCE = 60


def in_threads(*jobs):
    """The jobs' results. The threads are daemons, so that a deadlock fails the test and does not hang it."""
    results = [queue.Queue() for _ in jobs]

    def work(job, result):
        try:
            result.put((job(), None))
        except BaseException as error:
            result.put((None, error))

    for pair in zip(jobs, results, strict=True):
        threading.Thread(target=work, args=pair, daemon=True).start()
    outcomes = [result.get(timeout=PATIENCE) for result in results]
    for _, error in outcomes:
        if error is not None:
            raise error
    return [value for value, _ in outcomes]


def assert_same_alone_and_together(jobs, repeats):
    alone = [job() for job in jobs]
    together = in_threads(*(lambda job=job: [job() for _ in range(repeats)] for job in jobs))
    np.testing.assert_equal(together, [[result] * repeats for result in alone])


class Overlap:
    """Makes a second job start while the first is inside a forward, and go on only after the first has ended.

    If the second has to wait for its turn, the first goes on without it.
    """

    def __init__(self):
        self.first_inside, self.second_inside, self.first_done = (threading.Event() for _ in range(3))
        self._role = threading.local()

    def layer(self):
        return model(lambda _, x: self._pause() or x)

    def _pause(self):
        role = vars(self._role).pop("name", None)
        if role == "first":
            self.first_inside.set()
            self.second_inside.wait(0.2)
        elif role == "second":
            self.second_inside.set()
            assert self.first_done.wait(PATIENCE)

    def run(self, first, second):
        def lead():
            self._role.name = "first"
            try:
                return first()
            finally:
                self.first_done.set()

        def follow():
            assert self.first_inside.wait(PATIENCE)
            self._role.name = "second"
            return second()

        return in_threads(lead, follow)


def norm():
    """In eval mode it gives (x - 1) / 2."""
    return with_state(nn.BatchNorm(2, eps=1e-12), {"running_mean": 1, "running_var": 4})


@pytest.mark.parametrize("shares", ["the model", "a layer"])
def test_a_thread_that_finishes_does_not_put_another_in_training_mode(shares):
    overlap, layer, x = Overlap(), norm(), random(8, 2)
    one = nn.Sequential(overlap.layer(), layer)
    other, before = one if shares == "the model" else nn.Sequential(overlap.layer(), layer), mq.state_dict(layer)
    for y in overlap.run(lambda: mq.predict(one, x), lambda: mq.predict(other, x)):
        np.testing.assert_allclose(y, (x - 1) / 2, rtol=1e-6)
    assert_same_state(mq.state_dict(layer), before)
    assert one.training and other.training and layer.training


def test_a_prediction_neither_feeds_nor_sees_a_calibration():
    overlap = Overlap()
    net = nn.Sequential(nn.Quantizer("uint2/minmax"), overlap.layer()).eval()
    mq.calibrate(net, span(0, 30, 1))
    _, y = overlap.run(lambda: mq.calibrate(net, span(0, 3, 1)), lambda: mq.predict(net, [[1.2], [100]]))
    assert y.tolist() == [[1], [3]]


def test_a_model_can_predict_while_another_thread_traces_it():
    overlap, x = Overlap(), random(8, 2)
    net = nn.Sequential(overlap.layer(), norm()).eval()
    graph, y = overlap.run(lambda: mq.trace(net, x), lambda: mq.predict(net, x))
    for result in (y, mq.predict(graph, x)):
        np.testing.assert_allclose(result, (x - 1) / 2, rtol=1e-6)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", ["graph", "layers"])
def test_many_threads_get_the_outputs_of_one_and_leave_the_model_as_it_was(form, training):
    x, labels = random(16, 4), np.arange(16) % 2
    first = nn.Linear(4, 2) if mq.backend() == "numpy" else dense(4, 2)
    net = nn.Sequential(first, norm(), nn.Dropout(0.5))
    q = mq.calibrate(mq.quantize(net, example=x) if form == "graph" else mq.quantize_layers(net), x).train(training)
    before, tensor = mq.state_dict(q), mq.tensor(x)
    jobs = [
        lambda: mq.predict(q, x),
        lambda: mq.predict(q, tensor, batch_size=8),
        lambda: mq.predict(q, [tensor, x]),
        lambda: mq.evaluate(q, (x, labels)),
    ]
    assert_same_alone_and_together(jobs, 10)
    assert_same_state(mq.state_dict(q), before)
    assert q.training == training


def test_all_workflow_calls_at_once_give_what_they_give_alone():
    x, labels = random(16, 4), np.arange(16) % 3
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3), nn.ReLU())
    q = calibrated(net, x)
    twin, before = copy.deepcopy(q).eval(), mq.state_dict(q)
    jobs = [
        lambda: mq.predict(q, x, batch_size=8),
        lambda: mq.predict(net, x),
        lambda: mq.predict(twin, x),
        lambda: mq.evaluate(q, (x, labels))["loss"],
        lambda: mq.calibrate(q, x) is q,
        lambda: mq.calibrate(twin, x) is twin,
        lambda: mq.compare(net, q, x).rows[0]["sqnr_db"],
        lambda: mq.convert(q)(x),
        lambda: mq.export(q, "q.onnx", check=x).max_lsb,
    ]
    assert_same_alone_and_together(jobs, 3)
    assert_same_state(mq.state_dict(q), before)
    assert net.training and q.training and not twin.training


def test_threads_share_a_model_in_eval_mode_unless_the_framework_forbids_it():
    together, met = threading.Barrier(2), []
    takes_turns = mq.backend() == "mindspore"

    def meet(self, x):
        try:
            met.append(together.wait(0.2 if takes_turns else PATIENCE))
        except threading.BrokenBarrierError:
            return x
        return x

    one = model(meet).eval()
    other = model(meet).eval() if takes_turns else one  # on MindSpore, even different models
    in_threads(lambda: mq.predict(one, random(1, 2)), lambda: mq.predict(other, random(1, 2)))
    assert len(met) == (0 if takes_turns else 2)


def test_a_loader_may_wait_for_a_thread_that_predicts():
    net, x = norm(), random(4, 2)

    def loader():
        with ThreadPoolExecutor(1) as pool:
            yield pool.submit(mq.predict, net, x).result(PATIENCE / 10)

    (y,) = in_threads(lambda: mq.predict(net, loader()))
    np.testing.assert_allclose(y, ((x - 1) / 2 - 1) / 2, rtol=1e-6)


@host
def test_evaluation_can_be_nested_and_ends_after_an_error():
    net, x = norm(), random(4, 2)
    with pytest.raises(KeyboardInterrupt), evaluating(net):
        mq.predict(net, x)
        assert not net.training
        raise KeyboardInterrupt
    assert net.training
    np.testing.assert_allclose(in_threads(lambda: mq.predict(net, x))[0], (x - 1) / 2, rtol=1e-6)


@host
def test_two_threads_that_need_each_other_s_model_do_not_wait_for_ever():
    one, other, both_inside = norm(), norm(), threading.Barrier(2)

    def use(first, second):
        with evaluating(first):
            both_inside.wait(PATIENCE)
            mq.predict(second, random(2, 2))

    with refused(ValueError, "Two threads", "eval mode"):
        in_threads(lambda: use(one, other), lambda: use(other, one))


@host
def test_a_stream_of_predictions_does_not_starve_calibration():
    overlap, x = Overlap(), np.float32([[1.2]])
    net = mq.calibrate(nn.Sequential(overlap.layer(), nn.Quantizer("uint2/minmax")).eval(), span(0, 30, 1))

    def predict_once_calibration_waits():
        while not any(turn.is_exclusive for turn in list(turns._queue)):
            threading.Event().wait(0.001)
        return mq.predict(net, x)

    def second():
        return in_threads(lambda: mq.calibrate(net, span(0, 3, 1)), predict_once_calibration_waits)[1]

    assert [y.item() for y in overlap.run(lambda: mq.predict(net, x), second)] == [0, 1]


@host
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_does_not_wait_for_threads_that_it_lacks():
    net = norm()

    def fork():
        if (child := os.fork()) == 0:
            signal.alarm(PATIENCE // 10)
            os._exit(int(mq.predict(net, np.float32([[5, 5]])).sum()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    with evaluating(net):
        assert in_threads(fork) == [4]


def test_a_copy_that_is_made_during_a_calibration_goes_on_rounding():
    quantizer, copies = mq.calibrate(nn.Quantizer("uint2/minmax"), span(0, 3, 1)), []
    net = nn.Sequential(quantizer, model(lambda _, x: copies.append(copy.deepcopy(quantizer)) or x))
    mq.calibrate(net, span(0, 3, 1))
    assert copies
    for twin in copies:
        assert mq.to_numpy(twin(np.float32([[1.2], [2.9]]))).tolist() == [[1], [3]]
