import contextlib

import pytest
import speedups
from helpers import SLOW_BACKENDS

import multiquant as mq
from multiquant.conformance import cases  # noqa: F401
from multiquant.conformance.harness import CASES, EAGER, Run, modes


def marks_for(case, mode):
    if mode != EAGER:
        return pytest.mark.compiles
    return pytest.mark.slow if case.name.startswith("integer_") and mq.backend() in SLOW_BACKENDS else ()


@pytest.mark.parametrize(
    ("case", "mode"),
    [
        pytest.param(case, mode, id=f"{case.name}-{mode}", marks=marks_for(case, mode))
        for mode in modes()
        for case in CASES
        if case.applies(mq.backend(), mode)
    ],
)
def test_each_conformance_case_gives_its_stated_answer(case, mode):
    with speedups.inductor_without_repeats() if mode == "torch.compile" else contextlib.nullcontext():
        case.check(Run(mode))
