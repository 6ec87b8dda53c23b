from pathlib import Path

import numpy as np
import pytest

from ctx_engine import InputError
from ctx_engine.probing.calibration import Calibration
from ctx_engine.tools.probe.fitting import Example, fit_calibration

VERSION_1 = '{"version":1,"model":"m","shape":[2,3],"heads":[[1,2]],"bias":[1,0,0,0],"accuracy":0.5}'


def test_fitting_selects_the_retrieval_head_and_corrects_its_biases():
    rng, examples = np.random.default_rng(0), []
    for gold in [*range(5)] * 8:
        tokens, mass = rng.integers(20, 400, 5), rng.random((4, 8, 5))
        mass[2, 5] = tokens * np.exp(np.linspace(0, 2, 5) + 4 * (np.arange(5) == gold)) / 1e5
        examples.append(Example(mass, tokens, gold))
    calibration = fit_calibration(examples)
    assert calibration.heads == [(2, 5)] and min(calibration.bias[:2]) > 0.2
    assert all(calibration.compute_relevance(e.mass, e.tokens).argmax() == e.gold for e in examples)


def test_released_version_1_file_is_loaded():
    calibration = Calibration.load_for_model(Path(__file__).parents[1] / "data" / "calibration-v1.json", "any", (4, 8))
    assert (calibration.model, calibration.heads) == ("sample", [(2, 5)])
    relevance = calibration.compute_relevance(np.arange(1, 97).reshape(4, 8, 3), np.array([10, 30, 20]))
    assert relevance == pytest.approx([0.616566, 0.216349, 0.167085], abs=1e-6)


def test_version_and_shape_are_validated(tmp_path):
    (file := tmp_path / "heads.json").write_text(VERSION_1)
    relevance = Calibration.load_for_model(file, "any", (2, 3)).compute_relevance(
        np.ones((2, 3, 2)), np.array([10, 30])
    )
    assert relevance == pytest.approx([0.75, 0.25])
    with pytest.raises(InputError, match="this model has"):
        Calibration.load_for_model(file, "any", (4, 3))
    for old, new, message in [('"version":1', '"version":2', "version 1"), ("[[1,2]]", "[[2,2]]", "outside")]:
        file.write_text(VERSION_1.replace(old, new))
        with pytest.raises(InputError, match=message):
            Calibration.from_file(file)
