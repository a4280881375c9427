"""Files whose record of the traced model's modules is not what tracing writes."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import random, refused

import multiquant as mq
from multiquant import nn

X = random(8, 4)


def saved_with(change):
    """A model, whose file has been changed and has lost its checksum."""
    q = mq.trace(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4)), X)
    mq.save(q, "q.safetensors")
    with safetensors.safe_open("q.safetensors", "numpy") as file:
        graph, metadata = json.loads(file.metadata()["multiquant.graph"]), file.metadata()
    change(graph)
    metadata["multiquant.graph"] = json.dumps(graph)
    del metadata["multiquant.checksum"]
    safetensors.numpy.save_file(mq.state_dict(q), "odd.safetensors", metadata)
    return q


@pytest.mark.parametrize(
    "fields",
    [
        {"module": "a." * 3000 + "a"},
        {"depth": -1},
        {"result": 3},
        {"result": ["value", "0", [0, 5]]},
        {"arguments": ["tuple", [[]]]},
        {"arguments": ["dict", [["unknown"]], []]},
    ],
)
def test_a_malformed_record_is_refused(fields):
    saved_with(lambda graph: graph["boundaries"][0].update(fields))
    with refused(ValueError, "'odd.safetensors' is damaged"):
        mq.load("odd.safetensors")


def test_a_variables_name_cannot_be_too_deep_either():
    saved_with(lambda graph: graph["state"]["0.bias"].update(aliases=["a." * 3000 + "a"]))
    with refused(ValueError, "is damaged", "levels"):
        mq.load("odd.safetensors")


def test_a_module_whose_name_is_taken_does_not_change_the_model():
    names = ["1.momentum", "1.eps", "1.affine", "1.num_batches_tracked", "1.reset_running_stats", "0.weight.x", "0..a"]
    q = saved_with(lambda graph: graph["boundaries"].extend([graph["boundaries"][0] | {"module": x} for x in names]))
    loaded = mq.load("odd.safetensors").train()
    np.testing.assert_array_equal(mq.to_numpy(loaded(X)), mq.to_numpy(q(X)))
    np.testing.assert_array_equal(mq.predict(loaded, X), mq.predict(q, X))
