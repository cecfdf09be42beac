import numpy as np

from tests.analyses.helpers import NAMES, REGIONS, fit_peer_svm


def test_region_models_match_scikit_learn_on_one_region(patients):
    maps, labels, model, regions = patients
    insula = maps[:, NAMES[REGIONS] == "Insula_L"]
    decisions = np.empty(24)
    for train, test in model.plan.folds:
        decisions[test] = fit_peer_svm(insula[train], labels[train])[1](insula[test])
    assert regions["cv_score"]["Insula_L"] == np.mean(decisions[labels, None] > decisions[~labels])
