import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bids_wrapi.stats import pvalues


def test_permutation_test_counts_ties_and_skips_undefined_permutations():
    values = np.array([0.3, 0.1 + 0.2, 0.1, 0.2, 0.9, np.nan])
    assert pvalues.PermutationTest(values).p == 3 / 5
    assert pvalues.PermutationTest(values, larger_is_better=False).p == 4 / 5
    assert pvalues.PermutationTest(values).chance == pytest.approx(0.375)
    assert np.isnan(pvalues.PermutationTest(values[:1]).p)


def test_compute_family_wise_p_matches_counting_and_ignores_duplicates():
    values = np.random.default_rng(0).normal(size=(3, 200)) * [[1], [10], [0.1]]
    values[0, 0] = 2.2
    family = [
        pvalues.PermutationTest(values[0]),
        pvalues.PermutationTest(values[1]),
        pvalues.PermutationTest(-values[2], larger_is_better=False),
    ]
    p_values = (values[:, None, :] >= values[:, :, None]).mean(axis=2)
    assert_allclose(
        pvalues.compute_family_wise_p(family),
        [np.mean(p_values.min(axis=0) <= p) for p in p_values[:, 0]],
    )
    undefined = pvalues.PermutationTest(values[0, :1])
    assert_allclose(
        pvalues.compute_family_wise_p([family[0], undefined, family[0]]),
        [family[0].p, np.nan, family[0].p],
    )


def test_correct_by_max_statistic_matches_counting_and_rejects_in_large_family():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 200)) * rng.uniform(1, 9, (300, 1)) + rng.normal(size=(300, 1))
    values[0, 0], values[1] = -60, np.nan
    family = pvalues.correct_by_max_statistic(values, larger_is_better=False)
    z = -stats.zscore(np.delete(values, 1, axis=0), axis=1)
    expected = [(1 + np.sum(z[:, 1:].max(axis=0) >= observed)) / 200 for observed in z[:, 0]]
    assert_allclose(np.delete([test.p_fwe for test in family], 1), expected)
    assert family[0].p_fwe == 1 / 200
    assert np.isnan(family[1].p_fwe)
    assert (
        pvalues.correct_by_max_statistic(values[2:3])[0].p_fwe
        == pvalues.PermutationTest(values[2]).p
    )
