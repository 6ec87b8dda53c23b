"""A model's retrieval heads and their biases: the calibration file, and the relevance computed from it."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, ValidationError

from ctx_engine.request.errors import InputError
from ctx_engine.request.files import read_json

BUNDLED_DIRECTORY = Path(__file__).parent / "calibrations"


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1]
    model: str
    shape: tuple[int, int]  # (layer count, heads per layer)
    heads: list[tuple[NonNegativeInt, NonNegativeInt]] = Field(min_length=1)  # (layer, head)
    bias: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # coefficients of `compute_bias_features`
    accuracy: float  # on held-out synthetic prompts

    @classmethod
    def from_file(cls, path: Path) -> "Calibration":
        row = read_json(path)
        if row.get("version") != 1:
            raise InputError(str(path), "is not a calibration of version 1, the only supported version")
        try:
            calibration = cls.model_validate(row)
        except ValidationError as error:
            raise InputError(str(path), str(InputError.from_pydantic("", error))) from None
        if (np.array(calibration.heads) >= calibration.shape).any():
            raise InputError(str(path), f"`heads` has an entry outside `shape` {calibration.shape}")
        return calibration

    @classmethod
    def load_for_model(cls, path: Path | None, model: str, shape: tuple[int, int]) -> "Calibration | None":
        """Reads `path`, or if it is None, returns the bundled calibration that matches `model` and `shape`."""
        if path is None:
            paths = (file for file in BUNDLED_DIRECTORY.glob("*.json") if file.stem.lower() in model.lower())
            return next((calibration for calibration in map(cls.from_file, paths) if calibration.shape == shape), None)
        calibration = cls.from_file(path)
        if calibration.shape != shape:
            raise InputError(str(path), f"is for {calibration.shape} layers and heads, and this model has {shape}")
        return calibration

    def compute_relevance(self, mass: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Maps `mass` [layer, head, document] and `tokens` [document], in prompt order, to shares that sum to 1."""
        scores = compute_log_mass(mass[*np.transpose(self.heads)]) - compute_bias_features(tokens) @ self.bias
        shares = np.exp(scores - scores.max())
        return shares / shares.sum()


def compute_log_mass(mass: np.ndarray) -> np.ndarray:
    """Maps `mass` [head, document] to a log score per document."""
    return np.log(mass.astype(float).sum(axis=0) + 1e-12)


def compute_bias_features(tokens: np.ndarray) -> np.ndarray:
    """Returns [document, 4] features that bias attention: log length, relative position, is first, is last."""
    index = np.arange(len(tokens))
    return np.stack([np.log(tokens), index / max(index[-1], 1), index == 0, index == index[-1]], axis=1)
