import numpy as np
from numpy.testing import assert_allclose

from bids_wrapi.stats.region_sums import add_region_norms
from bids_wrapi.stats.regions import Parcellation, compute_z_scores


def test_parcellation_blockwise_means_match_loop_for_two_atlases():
    rng = np.random.default_rng(0)
    labels, values = [rng.integers(3, size=50), rng.choice([0, 2, 4], size=50)], rng.random((50, 6))
    parcellation = Parcellation(labels, [3, 5])
    sums = np.zeros((8, 6))
    for columns in np.split(np.arange(50), [20]):
        present, indices = parcellation.index_regions(columns)
        block_sums = np.zeros((len(present), 6))
        add_region_norms(-values[None, columns], 1, indices, block_sums)
        sums[present] += block_sums
    weights = parcellation.compute_region_weights()
    for atlas, means, weight in zip(labels, parcellation.compute_means(sums), weights, strict=True):
        for region, mean in enumerate(means.T):
            assert_allclose(
                mean, values[atlas == region].mean(axis=0) if region in atlas else np.nan
            )
        assert_allclose(weight @ values, np.nanmean(means[:, :-1], axis=1), rtol=1e-6)


def test_compute_z_scores_matches_definition():
    rng = np.random.default_rng(0)
    nw = np.exp(
        rng.normal(size=(1001, 30)) * rng.uniform(0.1, 0.5, 30) + rng.normal(size=(1001, 1))
    )
    nw[0, :3] *= 3
    scores = np.log(nw) - np.log(nw[1:]).mean(axis=0)
    scores -= np.median(scores, axis=1, keepdims=True)
    expected = (scores[0] - scores[1:].mean(axis=0)) / scores[1:].std(axis=0, ddof=1)
    # The observed row shifts the regional means, and so the medians, by 1 / 1000 of its effect.
    assert_allclose(compute_z_scores(nw)[0], expected, atol=0.005)
    assert_allclose(compute_z_scores(nw[::-1])[::-1], compute_z_scores(nw))


def test_compute_z_scores_is_nan_for_empty_maps_and_regions():
    nw = np.random.default_rng(0).random((50, 6))
    nw[3], nw[:, 4], nw[:, 5], nw[0, 0] = 0, 0, np.nan, 0
    z = compute_z_scores(nw)
    assert np.isnan(z[3]).all()
    assert np.isnan(z[:, 4:]).all()
    assert np.isfinite(np.delete(z, 3, axis=0)[:, :4]).all()
    assert np.nanargmin(z[0]) == 0
