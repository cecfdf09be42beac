import pytest

from bids_wrapi.preprocessing.glm import run
from tests.fmri_helpers import write_tiny_study


@pytest.fixture(autouse=True)
def skip_design_figures(monkeypatch):
    monkeypatch.setattr(run, "write_design_figure", lambda *_: None)


@pytest.fixture
def bids(tmp_path):
    return write_tiny_study(tmp_path / "bids", noise=0.01)
