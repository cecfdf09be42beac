import numpy as np
import pandas as pd
from sklearn.svm import SVC

from benchmarks.scenarios import analyze_simulated
from bids_wrapi.config import Settings
from bids_wrapi.simulation.anatomy import load_anatomy

ANATOMY = load_anatomy(12)
NAMES = np.array([*ANATOMY.atlas.names.values(), "others"])
REGIONS = ANATOMY.atlas.get_region_indices(ANATOMY.voxels)


def analyze_regions(simulated, **options):
    """Return the pooled model, and its extra region columns indexed by name."""
    settings = Settings(**{"target": simulated.study.driver, "n_permutations": 99} | options)
    model = analyze_simulated(simulated, settings)
    return model, pd.DataFrame(model.region_columns["gm", "AAL"], NAMES)


def fit_peer_svm(maps, labels):
    """Return the weights of scikit-learn's SVC on the raw maps, and its decision function."""
    mean = maps.mean(axis=0)
    scale = np.sqrt(((maps - mean) ** 2).sum(axis=1).mean())
    peer = SVC(kernel="linear", class_weight="balanced", tol=1e-8).fit(
        (maps - mean) / scale, labels
    )
    return peer.coef_[0] / scale, lambda new: peer.decision_function((new - mean) / scale)
