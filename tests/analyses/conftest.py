import pytest

from bids_wrapi.simulation.study import Site, Study, simulate
from tests.analyses.helpers import ANATOMY, analyze_regions


@pytest.fixture(scope="session")
def patients():
    simulated = simulate(Study((Site("A", 24),), "diagnosis", 0.1), ANATOMY, 0)
    is_control = (simulated.table["diagnosis"] == "control").to_numpy()
    model, regions = analyze_regions(simulated, localize=("scores",), cv="kfold:4")
    return simulated.maps.astype(float), is_control, model, regions
