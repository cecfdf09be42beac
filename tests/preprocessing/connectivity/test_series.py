from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_wrapi.errors import DataError
from bids_wrapi.preprocessing.connectivity.series import RegionSeries, compute_connectome


def test_compute_connectome_matches_spike_regression_and_marks_bad_regions():
    rng = np.random.default_rng(0)
    confounds = rng.normal(size=(60, 2))
    values = 1000 + rng.normal(size=(60, 8)) + 5 * confounds @ rng.normal(size=(2, 8))
    design = np.column_stack([np.ones(60), confounds, np.eye(60)[:, [3, 10, 11]]])
    expected = np.corrcoef((values - design @ np.linalg.lstsq(design, values)[0])[:, :5].T)
    values[3] = 1e6
    values[10] = 0
    values[11] = np.nan
    values[:, 5] = 1000.1
    values[:, 6] = np.nan
    values[20, 7] = np.nan
    series = RegionSeries(tuple("abcdefgh"), values, np.arange(60) == 3, confounds * [1, 1e-12])

    matrix, n_retained = compute_connectome(series, Path("run"))

    assert n_retained == 57
    assert_allclose(matrix[:5, :5], expected, atol=1e-10)
    assert np.isnan(matrix[5:]).all()


@pytest.mark.parametrize(
    ("n_censored", "scale", "message"),
    [
        (20, 1, "20 usable volumes of 40"),
        (40, 1, "0 usable volumes"),
        (0, 0, "0 regions that vary"),
    ],
)
def test_compute_connectome_rejects_too_few_volumes_or_regions(n_censored, scale, message):
    values = 1 + scale * np.random.default_rng(0).normal(size=(40, 3))
    series = RegionSeries(tuple("abc"), values, np.arange(40) < n_censored, np.empty((40, 0)))
    with pytest.raises(DataError, match=f"run.tsv has {message}"):
        compute_connectome(series, Path("run.tsv"))
