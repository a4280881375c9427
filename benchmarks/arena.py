"""Starts contenders, each in its own process and environment, and lets them take turns."""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import multiquant as mq

HERE = Path(__file__).resolve().parent
PEERS = HERE.parent / ".peers"
REQUIREMENTS = {
    "torch.ao": ["torch==2.13.0", "numpy"],
    "brevitas": ["torch==2.13.0", "brevitas==0.13.4"],
    "tfmot": ["tensorflow==2.22.0", "tf-keras==2.22.0", "tensorflow-model-optimization==0.8.1"],
}
# For long runs that share the cores, on which idle threads would spin.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
_TURN_SECONDS, _MOST_AT_ONCE = 0.15, 8


def python_for(library):
    """A peer's interpreter. Its environment is made at first use, and again if its requirements change."""
    if library not in REQUIREMENTS:
        return sys.executable
    folder, wanted = PEERS / library, REQUIREMENTS[library]
    python, stamp = folder / "bin" / "python", folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text().split() != wanted:
        print(f"Setting up {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *wanted], check=True)
        stamp.write_text("\n".join(wanted))
    return python


class Arena:
    """Holds Fashion-MNIST in files that need only NumPy."""

    def __init__(self, data, device="cpu"):
        self._folder, self._device = tempfile.TemporaryDirectory(), device
        try:
            train, test = mq.datasets.fashion_mnist(data)
        except mq.Error as error:
            print(f"{error} The option is --data.", file=sys.stderr)
            raise SystemExit(2) from None
        for name, array in zip(("x", "y", "x_test", "y_test"), (*train, *test), strict=True):
            np.save(Path(self._folder.name, name), array)

    @contextlib.contextmanager
    def _started(self, measure, job, variables):
        env = os.environ | {"MULTIQUANT_BACKEND": job.framework, "MULTIQUANT_DEVICE": self._device}
        if self._device == "cpu":
            python, env = python_for(job.library), env | {"CUDA_VISIBLE_DEVICES": ""}
        else:  # only this environment's framework is known to suit the GPU's driver
            python = sys.executable
        command = [python, "-m", "contenders", measure, json.dumps(dataclasses.asdict(job))]
        with tempfile.TemporaryFile("w+") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            with subprocess.Popen([*command, self._folder.name], cwd=HERE, env=env | variables, **pipes) as process:
                try:
                    yield _Contender(job, process, log)
                finally:
                    process.kill()

    def ask(self, measure, job, **variables):
        with self._started(measure, job, variables) as contender:
            return contender.answer()

    def ask_all(self, measure, jobs, **variables):
        """Each job with its answer, in order. Several run at once, so this is not for times."""
        for library in {job.library for job in jobs}:
            python_for(library)
        pool = concurrent.futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE))
        try:
            yield from zip(jobs, pool.map(lambda job: self.ask(measure, job, **variables), jobs), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)

    def step_times(self, jobs, rounds):
        """Seconds for a step: a row for each round, and a column for each job. Those that wait are suspended."""
        with contextlib.ExitStack() as stack:
            contenders = [stack.enter_context(self._started("speed", job, {})) for job in jobs]
            for contender in contenders:
                contender.answer()
                contender.steps(3)
            turns = [max(2, round(_TURN_SECONDS / min(contender.steps(3)))) for contender in contenders]
            times, order = np.empty((rounds, len(jobs))), np.random.default_rng(0)
            for row in times:
                for index in order.permutation(len(jobs)):
                    row[index] = np.mean(contenders[index].steps(1 + turns[index])[1:])  # the first warms the caches
            return times


@dataclasses.dataclass
class _Contender:
    job: object
    process: subprocess.Popen
    log: object

    def answer(self):
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            raise SystemExit(f"{self.job} failed:\n{self.log.read()[-3000:]}")
        return json.loads(line)

    def steps(self, number):
        self.process.send_signal(signal.SIGCONT)
        print(number, file=self.process.stdin, flush=True)
        seconds = self.answer()
        self.process.send_signal(signal.SIGSTOP)  # or its idle threads could spin
        return seconds
