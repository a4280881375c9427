"""The quick part of benchmarks/census.py: one or two of each framework's models."""

import importlib

import pytest
from helpers import FRAMEWORKS, ROOT

import multiquant as mq

QUICK = {
    "tensorflow": ["ESPCN super-resolution"],
    "torch": ["YOLO-style detector", "NSNet2-style denoiser"],
    "mindspore": ["DCGAN generator"],
}


@pytest.mark.slow
@pytest.mark.only(*FRAMEWORKS)
@pytest.mark.parametrize("name", QUICK.get(mq.backend(), []))
def test_a_census_model_trains_converts_and_runs(name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    census = importlib.import_module("census")
    row = census.survey(name, tmp_path, ("onnxruntime", "litert", "tflite-micro"))
    assert census.is_met(row) and row["tflite-micro"] == census.EXACT and row["sqnr"] > 10, row
