import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from bids_wrapi.analyses.single_voxel import SingleVoxel


def test_single_voxel_matches_regression_in_each_fold(patients):
    maps, labels, model, _ = patients
    outputs = np.empty(24)
    columns = np.empty(24, int)
    for train, test in model.plan.folds:
        y = labels[train]
        best = np.abs(stats.pearsonr(maps[train].T, 1.0 * y, axis=1)[0]).argmax()
        x = maps[train, best]
        midpoint = (x[y].mean() + x[~y].mean()) / 2
        columns[test] = best
        outputs[test] = stats.linregress(x, 2.0 * y).slope * (maps[test, best] - midpoint)

    actual = model.get_analysis(SingleVoxel).predictions["gm"]
    assert_array_equal(actual.columns[0], columns)
    assert_allclose(actual.outputs[0], outputs, atol=1e-6)
