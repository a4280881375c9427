import json

import numpy as np
import pytest
from helpers import FRAMEWORKS, ROOT, python, succeeded


@pytest.mark.thorough
def test_each_low_bit_net_learns_alike_on_each_framework():
    printed = [succeeded(python(ROOT / "examples/low_bit.py", MULTIQUANT_BACKEND=name)) for name in FRAMEWORKS]
    accuracies = np.array([[float(line.split()[-1]) for line in text.splitlines()] for text in printed])
    assert accuracies.shape == (3, 5)
    assert accuracies.min() >= 0.9
    assert np.ptp(accuracies, axis=0).max() <= 0.02


@pytest.mark.slow
def test_the_picture_of_the_quantizers_can_be_drawn(tmp_path):
    succeeded(python(ROOT / "docs/draw_quantizers.py", "drawn.png"))
    assert (tmp_path / "drawn.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_chart_of_the_benchmarks_can_be_drawn(tmp_path):
    row = {"framework": "torch", "net": "mlp", "library": "multiquant", "setting": "8", "quartiles": [1, 2, 3]}
    (tmp_path / "speed.json").write_text(json.dumps([row]))
    succeeded(python(ROOT / "docs/draw_benchmarks.py", "speed.json", "drawn.png"))
    assert (tmp_path / "drawn.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_transformer_example_learns_moves_and_keeps_its_bits_on_tflite_micro():
    *stages, report = succeeded(
        python(ROOT / "examples/transformer.py", "mindspore", MULTIQUANT_BACKEND="torch")
    ).splitlines()[:4]
    assert [line.split(",")[0] for line in stages] == ["torch", "mindspore", "mindspore"]
    trained, loaded, further = (float(line.split()[-1]) for line in stages)
    assert trained == loaded and min(trained, further) > 0.95
    assert "On TFLite Micro" in report and "100.00% of outputs are identical" in report
