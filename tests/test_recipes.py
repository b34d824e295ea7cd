"""The recipes and the page on deploying run as they stand, but for the length of training."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import sddenet as sd
from sddenet.model import reference
from sddenet.model.sampling import Sampler
from sddenet.model.traced import Model

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

DOCS = Path(__file__).parents[1] / "docs"


def run_page(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sd, "train", functools.partial(sd.train, iterations=5, test_paths=64, device="cpu"))
    names = {"__name__": "page"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / name).read_text("utf-8"), re.S)), names)
    return names


@pytest.mark.slow
def test_the_recipes(tmp_path, monkeypatch):
    names = run_page("recipes.md", tmp_path, monkeypatch)
    assert names["run"].u.shape == (1, 5000, 1)
    assert {path.name for path in tmp_path.iterdir()} == {"battery.png", "battery.onnx"}
    problems = [kind for kind in names.values() if isinstance(kind, type) and issubclass(kind, sd.Problem)]
    assert len(problems) == 12
    for kind in problems:
        model = Model(kind())
        history = Sampler(model, 0, "test", float).draws(0, 2).history[0]
        noise = np.full((model.steps, model.noises), 0.01)
        _, _, objective, _ = reference.rollout(model, lambda t, x, u, m=model.m: np.full(m, 0.3), history, noise)
        assert np.isfinite(objective), kind.__name__


@pytest.mark.slow
def test_deploying(tmp_path, monkeypatch):
    run_page("deploying.md", tmp_path, monkeypatch)
    assert (tmp_path / "policy.onnx").exists()
