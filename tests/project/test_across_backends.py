import numpy as np
import pytest
from helpers import FRAMEWORKS, assert_same_state, python, succeeded

pytestmark = pytest.mark.slow

TRAIN = """
import numpy as np
import multiquant as mq
from multiquant import nn

mq.seed(0)
(x, y), _ = mq.datasets.digits()
net = nn.Sequential(
    nn.Conv2d(1, 8, 3, stride=2, padding="same", bias=False), nn.BatchNorm(8), nn.ReLU(),
    nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, 10),
)
np.savez(f"{mq.backend()}-start", **mq.state_dict(net))
losses = mq.fit(net, (x[:64], y[:64]), epochs=10, batch_size=64, lr=5e-3)["loss"]
q = mq.quantize(net, example=x)
mq.fit(q, (x, y))
mq.save(q, mq.backend())
np.savez(f"{mq.backend()}-end", losses=losses, outputs=mq.predict(q, x))
"""
OPEN = f"""
import numpy as np, safetensors.numpy
import multiquant as mq

(x, _), _ = mq.datasets.digits()
for trainer in {FRAMEWORKS}:
    q, end = mq.load(trainer), np.load(f"{{trainer}}-end.npz")
    np.testing.assert_equal(mq.state_dict(q), safetensors.numpy.load_file(trainer))
    np.testing.assert_array_equal(mq.predict(q, x), end["outputs"], strict=True)
"""


def test_one_seed_trains_alike_and_checkpoints_give_the_same_bits_everywhere():
    """TensorFlow takes longest to start, so it trains last and opens the checkpoints in the same process."""
    for backend, program in (("torch", TRAIN), ("mindspore", TRAIN), ("tensorflow", TRAIN + OPEN)):
        result = python("-c", program, MULTIQUANT_BACKEND=backend)
        assert (result.returncode, result.stderr) == (0, "")
    for backend in FRAMEWORKS[1:]:
        assert_same_state(dict(np.load(f"{backend}-start.npz")), dict(np.load("torch-start.npz")))
        losses = [np.load(f"{name}-end.npz")["losses"] for name in (backend, "torch")]
        np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)
    for backend in ("torch", "mindspore", "numpy"):
        succeeded(python("-c", OPEN, MULTIQUANT_BACKEND=backend))
