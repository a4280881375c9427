"""One model is recorded and another is replayed, so each kind of difference can be put at a known node."""

from pathlib import Path

import numpy as np
import pytest
from helpers import calibrated, model, random

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance.harness import EAGER, modes
from multiquant.conformance.model_check import recording

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = random(8, 4)
# torch.compile needs a minute, so it is left to --thorough.
WHERE_COMPILING_IS_QUICK = pytest.mark.thorough if mq.backend() == "torch" else pytest.mark.slow


def net(middle=ops.tanh, momentum=0.1):
    mq.seed(0)
    parts = nn.Linear(4, 3), model(lambda self, x: middle(x)), nn.BatchNorm(3, momentum=momentum), nn.Linear(3, 2)
    return nn.Sequential(*parts)


def wrong(other, mode=EAGER):
    """What is out of bounds, in the order of the nodes."""
    findings = sorted(recording.replay(other, mode, Path()), key=lambda finding: finding.rank)
    assert findings
    return [finding.difference for finding in findings if not finding.difference.is_allowed]


def places(differences):
    return {(found.key.kind, found.key.node) for found in differences if found.key.node is not None}


def test_only_the_module_that_differs_is_blamed():
    recording.record(net(), (X,), Path())
    assert wrong(net()) == []
    found = wrong(net(lambda x: ops.tanh(x) * 1.01))
    assert found[0].key.node == "1" and found[0].share == pytest.approx(0.01, rel=1e-3)
    assert {node for _, node in places(found)} == {"1"}
    assert places(wrong(net(momentum=0.11))) == {("state", "2")}
    assert "NaN" in wrong(net(lambda x: ops.sqrt(x)))[0].mismatch
    if mq.backend() != "numpy":
        assert places(wrong(net(lambda x: ops.straight_through(ops.tanh(x), x)))) == {("gradients", "1")}


def test_a_graph_is_blamed_at_the_node_that_rounds_or_is_built_in_another_way():
    def quantized(spec="uint8", middle=ops.tanh):
        return calibrated(net(middle), X, mq.Config(overrides={"0": {"activations": spec}}))

    recording.record(quantized(), None, Path())
    assert wrong(quantized()) == []
    assert wrong(quantized("uint7"))[0].key.node == "0"
    assert wrong(quantized(middle=ops.sigmoid))[0].key.node == "1.sigmoid"


def test_a_value_that_rounding_tips_to_the_next_code_is_no_difference():
    def rounding(factor):
        return model(lambda self, x: ops.round(x * factor))

    ties = np.float32(np.arange(32).reshape(8, 4) % 2 - 0.5)  # half of a batch is clipped to these
    recording.record(rounding(1.0), (ties,), Path())
    assert wrong(rounding(1 + 1e-6)) == []


@pytest.mark.compiles
@pytest.mark.trains
@WHERE_COMPILING_IS_QUICK
def test_a_compiled_graph_is_compared_node_by_node():
    def traced(slope):
        return mq.trace(model(lambda self, x: ops.tanh(ops.leaky_relu(x, slope))), X)

    recording.record(traced(0.1), (X,), Path())
    assert places(wrong(traced(0.2), modes()[1])) == {("outputs", "leaky_relu"), ("gradients", "leaky_relu")}
