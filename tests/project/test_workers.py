"""Two real workers on 127.0.0.1, under each framework's launcher. worker_scripts/job.py is what they run."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from helpers import FRAMEWORKS, array, assert_same_state, environment, few_digits, small_net

import multiquant as mq
from multiquant.ir import checkpoint
from multiquant.nn import range_sync

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parent / "worker_scripts" / "job.py"
HOST = "127.0.0.1"
PATIENCE = 900  # seconds, after which a job counts as hung


def free_ports():
    with socket.create_server((HOST, 0)) as one, socket.create_server((HOST, 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def launch_lines(backend):
    """The processes to start: each a command and its own variables."""
    ports, python = free_ports(), sys.executable
    if backend == "torch":
        options = ["--nproc-per-node=2", f"--master-addr={HOST}", f"--master-port={ports[0]}"]
        return [([python, "-m", "torch.distributed.run", *options], {"GLOO_SOCKET_IFNAME": "lo"})]
    if backend == "mindspore":
        options = ["--worker_num=2", "--local_worker_num=2", f"--master_addr={HOST}", f"--master_port={ports[0]}"]
        # The node timeout is how soon a dead worker is noticed, by heartbeats that need no share of the cores.
        # Without the other two it would also limit the wait for a worker that is merely slow.
        variables = {"MS_WORKER_IP": HOST, "MS_NODE_TIMEOUT": "15"}
        variables |= dict.fromkeys(("MS_CPU_COMM_OP_TIMEOUT", "MS_RECEIVE_MSG_TIMEOUT"), str(PATIENCE))
        return [([str(Path(python).with_name("msrun")), *options, "--join=True"], variables)]
    cluster = {"worker": [f"{HOST}:{port}" for port in ports]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    return [([python], {"TF_CONFIG": json.dumps(task)}) for task in tasks]


@pytest.fixture(scope="module")
def enclosure():
    """A prefix that runs a command where loopback is the only network, on systems that allow it.

    TensorFlow's server and torchrun's store listen on every interface, whatever address they are given.
    """
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        yield []
        return
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        is_up = holder.stdout.readline()
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"] if is_up else []


def launch(enclosure, backend, folder, stage):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shared = environment(PATH=path, MULTIQUANT_BACKEND=backend, OMP_NUM_THREADS="1")
    log = folder / f"{stage}.log"
    with log.open("w") as output:
        started = [
            subprocess.Popen(
                [*enclosure, *command, SCRIPT, stage], cwd=folder, env=shared | own, stdout=output, stderr=output
            )
            for command, own in launch_lines(backend)
        ]
    try:
        codes = [process.wait(PATIENCE) for process in started]
    finally:
        for process in started:
            process.send_signal(signal.SIGINT)  # at which a launcher ends its workers
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()
    return codes, log.read_text()


@pytest.fixture(scope="module", params=FRAMEWORKS)
def job(request, enclosure, tmp_path_factory):
    """Starting workers is dear, so all tests share one launch for each framework.

    That resumes from a checkpoint equal to the one that it leaves when it is killed. With RELAUNCH=1,
    a second launch resumes from that file itself.
    """
    folder, stages = tmp_path_factory.mktemp(request.param), ["first"]
    codes, log = launch(enclosure, request.param, folder, "first")
    assert (folder / "killed-at").exists(), log[-6000:]
    seconds_to_fail = time.time() - (folder / "killed-at").stat().st_mtime
    shutil.copy(folder / "killed-0", folder / "left")
    if os.environ.get("RELAUNCH") == "1":
        later_codes, log = launch(enclosure, request.param, folder, "again")
        assert set(later_codes) == {0}, log[-6000:]
        stages.append("again")
    found = {}
    for stage in stages:
        first, second = (pickle.loads((folder / f"{stage}-{index}.pickle").read_bytes()) for index in (0, 1))
        found |= {name: [first[name], second[name]] for name in first}
    return SimpleNamespace(backend=request.param, folder=folder, codes=codes, seconds_to_fail=seconds_to_fail, **found)


def test_each_worker_knows_its_place(job):
    assert job.place == [(0, 2), (1, 2)]


def test_workers_that_start_apart_end_with_identical_state_and_history(job):
    (history, state, figures), (other_history, other_state, _) = job.unbroken
    assert_same_state(other_state, state)
    assert other_history == history
    assert [int(value) for name, value in state.items() if name.endswith("calls")] == [6]  # 5 batches in 3 steps, twice
    assert history["val_loss"][-1] == pytest.approx(figures["loss"], rel=1e-6)
    assert history["val_accuracy"][-1] == pytest.approx(figures["accuracy"])


def test_one_step_equals_that_of_one_process_with_both_batches(job):
    together, alone, losses, loss = job.doubled_batch[0]
    assert_same_state(job.doubled_batch[1][0], together)
    assert losses == [pytest.approx(loss, rel=1e-6)]
    for name, value in alone.items():
        # Gradients, and the mean behind the binary quantizer (6) and what follows it, are sums in another order.
        holds_a_sum = name.endswith(("weight", "bias", "step")) or name.startswith(("6.", "7."))
        np.testing.assert_allclose(together[name], value, 1e-5 * holds_a_sum, 1e-7 * holds_a_sum, err_msg=name)


@pytest.mark.parametrize(
    ("form", "sizes", "validation"),
    [("arrays", [[2, 2, 2], [2, 2, 1]], 2), ("loader", [[4, 3], [4]], 1.5), ("own shards", [[3], [4, 4]], 5)],
)
def test_each_sample_is_seen_once(job, form, sizes, validation):
    """Its loss is the mean of the labels, which are 0 to 10."""
    steps, histories = zip(*[found[form] for found in job.sharding], strict=True)
    assert [[len(batch) for batch in own] for own in steps] == sizes
    assert sorted(label for own in steps for batch in own for label in batch) == list(range(11))
    assert histories[0] == histories[1] == {"loss": [pytest.approx(5)], "val_loss": [pytest.approx(validation)]}


@pytest.mark.parametrize("job", ["torch"], indirect=True)
def test_torch_loaders_that_shuffle_or_shard_give_each_sample_once(job):
    seen = [label for found in job.sharding for batch in found["shuffling"][0] for label in batch]
    assert sorted(seen) == list(range(11))
    epochs = [one + other for one, other in zip(*[found["sampler"][0] for found in job.sharding], strict=True)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]


def test_batch_norm_statistics_are_the_mean_over_all_samples(job):
    x = np.arange(12).reshape(6, 2) ** 2
    variance = (4 * x[:4].var(0, ddof=1) + 2 * x[4:].var(0, ddof=1)) / 6
    assert_same_state(*job.batch_norm)
    np.testing.assert_allclose(job.batch_norm[0]["running_mean"], x.mean(0) / 2, 1e-6)
    np.testing.assert_allclose(job.batch_norm[0]["running_var"], (1 + variance) / 2, 1e-5)


def test_workers_may_call_a_quantizer_unequally_often_on_batches_of_other_shapes(job):
    state, other = job.sequences_of_two_lengths
    assert_same_state(other, state)
    assert (state["round.min"], state["round.max"]) == (-1, 5)


def test_calibrate_predict_and_save_wait_for_no_other_worker(job):
    first, second = job.one_worker_acts
    assert_same_state(safetensors.numpy.load_file(job.folder / "by-one.safetensors"), second["calibrated"])
    assert_same_state(safetensors.numpy.load_file(job.folder / "by-all.safetensors"), first["callback"][3])
    # Training goes on from the first worker's range, which is some 100 times wider.
    assert second["callback"][3]["1.max"] == pytest.approx(first["calibrated"]["1.max"], rel=0.01)


def test_any_callback_stops_all_and_the_first_ones_changes_hold(job):
    for found in job.one_worker_acts:
        history, rate, trainable, state = found["callback"]
        assert (len(history["loss"]), rate, trainable) == (2, 0.025, [])
        assert_same_state(state, job.one_worker_acts[0]["callback"][3])


def test_a_fault_on_one_worker_is_raised_on_both(job):
    first, second = job.one_worker_acts
    for found in (first, second):
        message, before, after = found["nan"]
        assert "The loss is nan at step 1 of epoch 1. The batch's 'input' is not finite" in message
        np.testing.assert_array_equal(after, before)
        assert "Worker 1 has another number of epochs than worker 0" in found["epochs"]
    assert first["nan"][0].startswith("InvalidValue: On worker 1: ")
    assert first["labels"] == second["labels"].replace("InvalidValue: ", "InvalidValue: On worker 1: ")
    assert first["raises"] == "ZeroDivisionError: division by zero"
    assert second["raises"] == "WorkerFailed: Worker 0 failed with ZeroDivisionError: division by zero"


def test_workers_take_inputs_by_name(job):
    for (history, state), _ in job.inputs_by_name:
        assert (state["w"], state["total"]) == (pytest.approx(1 - 0.25 * 1.5), 11)
        assert history == {"loss": [pytest.approx(3)], "val_loss": [pytest.approx(3 * 0.625**0.5)]}


def test_a_gradient_that_is_not_finite_on_one_worker_leaves_both_with_their_last_good_state(job):
    for (_, good), (message, state) in job.inputs_by_name:
        assert "The loss is 0 at step 1 of epoch 1, but the gradient of 'w' is NaN" in message
        assert_same_state(state, good)


def test_ctrl_c_at_one_worker_stops_both_after_the_same_step(job):
    for found in job.one_worker_acts:
        assert found["interrupt"] == "KeyboardInterrupt: "
        assert found["steps left"] == [0.5]


def test_only_the_first_worker_writes_the_checkpoint(job):
    for name in ("unbroken", "killed", "interrupted"):
        assert [path.name for path in job.folder.glob(f"{name}-[01]")] == [f"{name}-0"]


def test_a_killed_worker_fails_the_job_which_then_resumes_to_the_same_bits(job):
    assert 0 not in job.codes
    assert job.seconds_to_fail < 120
    left, halfway = (checkpoint.read(job.folder / name) for name in ("left", "halfway"))
    assert left.run == halfway.run
    assert_same_state(left.state | left.run_state, halfway.state | halfway.run_state)
    for (history, state, _), progress in job.resumed:
        assert progress == pytest.approx([3 / 6, 4 / 6, 5 / 6])
        assert history == job.unbroken[0][0]
        assert_same_state(state, job.unbroken[0][1])


@pytest.mark.parametrize("compiled", [False, True])
def test_replicas_of_the_frameworks_own_loop_learn_one_range(job, compiled):
    """One is fed 0..1, and the other 0..5."""
    (state, outputs), (other_state, other_outputs) = (found[compiled] for found in job.own_loops)
    assert_same_state(other_state, state)
    np.testing.assert_array_equal(other_outputs, outputs)
    assert (state["0.min"], state["0.max"]) == (0, 5)
    assert (state["1.min"], state["1.max"]) == (0, pytest.approx(5, abs=0.002))  # the percentile 99.99
    for index in (0, 1):
        assert_same_state(safetensors.numpy.load_file(job.folder / f"own-{compiled}-{index}.safetensors"), state)


def test_fit_takes_over_a_model_from_the_frameworks_own_loop(job):
    state, other = (found["fit"] for found in job.own_loops)
    assert_same_state(other, state)
    assert not np.array_equal(state["2.weight"], job.own_loops[0][False][0]["2.weight"])


def test_the_widest_state_leaves_out_replicas_that_have_seen_nothing():
    seen = array([[1, 0, 0], [1, 1, 0]])
    low, high = array([[-1, -6, -6], [-2, 0, -6]]), array([[3, 6, 6], [1, 2, 6]])
    np.testing.assert_equal(range_sync.widest(False, (low, high, seen)), ([-2, 0, -6], [3, 2, 6], [1, 1, 0]))
    step, zero_point = array([[0.5, 9, 9], [0.25, 2, 9]]), array([[3, 8, 8], [7, 1, 8]])
    np.testing.assert_equal(range_sync.widest(True, (step, zero_point, seen)), ([0.5, 2, 9], [3, 1, 8], [1, 1, 0]))


@pytest.mark.trains
def test_another_frameworks_launcher_gets_a_warning(monkeypatch):
    variable, wanted = ("TORCHELASTIC_RUN_ID", "torch") if mq.backend() == "mindspore" else ("MS_ROLE", "mindspore")
    monkeypatch.setenv(variable, "any")
    with pytest.warns(UserWarning, match=f"trains alone. Set MULTIQUANT_BACKEND={wanted}"):
        mq.fit(small_net(), few_digits(8))
