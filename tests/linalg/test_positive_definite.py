import numpy as np
from numpy.testing import assert_allclose
from scipy import linalg

from bids_wrapi.linalg.positive_definite import complete_covariance, compute_kullback_mean


def draw_covariances(count):
    factors = np.random.default_rng(0).normal(size=(count, 6, 12))
    return factors @ factors.mT


def test_compute_kullback_mean_of_two_matrices_is_their_geodesic_midpoint():
    a, b = matrices = draw_covariances(2)

    mean = compute_kullback_mean(matrices.mean(axis=0), np.linalg.inv(matrices).mean(axis=0))

    assert_allclose(mean, a @ linalg.sqrtm(np.linalg.solve(a, b)), atol=1e-10)


def test_complete_covariance_has_the_known_block_and_the_priors_conditional_distribution():
    matrix, prior = draw_covariances(2)
    is_known = np.array([True, False, True, True, False, True])
    known = np.ix_(is_known, is_known)

    completed = complete_covariance(matrix, is_known, prior)

    assert_allclose(completed[known], matrix[known], atol=1e-10)
    # The rows of the precision matrix define the conditional distribution.
    assert_allclose(linalg.inv(completed)[~is_known], linalg.inv(prior)[~is_known], atol=1e-10)
