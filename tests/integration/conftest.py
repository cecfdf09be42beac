import pytest

from bids_wrapi.analyses.comparison import SubgroupComparison
from bids_wrapi.reporting.gallery import Gallery


@pytest.fixture
def skip_figures(monkeypatch):
    """Write reports without building their figures."""
    monkeypatch.setattr(Gallery, "draw", lambda *_: None)


@pytest.fixture(autouse=True)
def limit_mixed_site_splits(monkeypatch):
    """Fit 3 mixed-site splits per pair of sites instead of 100. No p-value depends on them."""
    monkeypatch.setattr(SubgroupComparison, "max_split_count", 3)
