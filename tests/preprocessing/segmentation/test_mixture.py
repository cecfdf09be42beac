import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from bids_wrapi.preprocessing.resolution import crop_to_content, limit_resolution, subsample
from bids_wrapi.preprocessing.segmentation.bias import BiasBasis
from bids_wrapi.preprocessing.segmentation.mixture import (
    CLASSES,
    Voxels,
    fit_mixture,
    initialize_mixture,
)
from bids_wrapi.spaces.interpolation import compute_grid_points, interpolate_trilinear
from bids_wrapi.spaces.volume import VolumeSpace

SHAPE = (20, 24, 28)
MEANS = np.array([0.75, 1.0, 0.35, 0.08])


@pytest.fixture(scope="module")
def fitted():
    """A mixture fitted to voxels drawn from their priors, under a known bias field."""
    rng = np.random.default_rng(0)
    indices = np.arange(np.prod(SHAPE))
    priors = rng.dirichlet([0.4, 0.4, 0.2, 0.2], len(indices)).T.astype(np.float32)
    labels = (rng.random(len(indices)) > priors.cumsum(axis=0)[:3]).sum(axis=0)
    x, y, z = np.array(np.unravel_index(indices, SHAPE, order="F")) / 12 - 1
    bias = 800 * np.exp(0.3 * x - 0.2 * y * z + 0.15 * z**2)
    intensities = (bias * np.abs(rng.normal(MEANS[labels], 0.04))).astype(np.float32)
    basis = BiasBasis(SHAPE, indices)
    voxels = Voxels(intensities, priors, basis.evaluate(indices))
    return fit_mixture(initialize_mixture(voxels), voxels, 16), voxels, basis, bias, labels


def test_fit_mixture_recovers_the_means_the_spread_and_the_bias(fitted):
    mixture, _, basis, bias, _ = fitted

    assert_allclose(mixture.means[:3], MEANS[:3], atol=0.01)
    assert mixture.sds[0] == pytest.approx(0.04, rel=0.1)
    assert np.std(np.log(basis.compute_field(mixture.bias) / bias)) < 0.005


def test_compute_posteriors_matches_bayes_rule(fitted):
    mixture, voxels, _, bias, _ = fitted
    corrected = (voxels.intensities / bias).astype(np.float32)
    densities = norm.pdf(corrected, mixture.means[:, None], mixture.sds[:, None])
    joint = densities * mixture.weights[:, None] * voxels.priors[CLASSES]

    actual = mixture.compute_posteriors(corrected, voxels.priors)
    assert_allclose(actual, joint / joint.sum(axis=0), atol=1e-3)


def test_compute_tissues_gives_probabilities_that_find_the_labels(fitted):
    mixture, voxels, _, bias, labels = fitted

    tissues = mixture.compute_tissues(voxels.intensities / bias, voxels.priors)

    assert tissues.min() >= 0
    assert tissues.sum(axis=0).max() < 1 + 1e-5
    assert np.mean(np.argmax([*tissues, 1 - tissues.sum(axis=0)], axis=0) == labels) > 0.97


def test_limit_resolution_makes_a_1_mm_image_agree_with_a_2_mm_one():
    def sample_wave(voxel_mm, limit):
        grid = VolumeSpace((round(60 / voxel_mm), 4, 4), np.diag([voxel_mm, 2, 2, 1.0]))
        # The sinc is the average over a voxel.
        wave = np.sinc(voxel_mm / 9) * np.sin(2 * np.pi * compute_grid_points(grid)[:, 0] / 9)
        values = limit_resolution(wave[None], grid)[0] if limit else wave
        points = np.float32([[x, 2, 2] for x in np.linspace(10, 46, 500)])
        return interpolate_trilinear(values, grid, points).std()

    assert sample_wave(1, limit=True) == pytest.approx(sample_wave(2, limit=True), rel=0.03)
    assert sample_wave(1, limit=False) > 1.15 * sample_wave(2, limit=False)


def test_crop_to_content_and_subsample_keep_each_voxel_at_its_position():
    affine = np.array([[0, -1, 0, 9], [0.7, 0, 0, -4], [0, 0, 2, 1], [0, 0, 0, 1]])
    grid = VolumeSpace(SHAPE, affine)
    volumes = np.zeros((1, grid.size), np.float32)
    grid.unflatten(volumes[0])[3:15, 6:9, 20:] = np.arange(1, 289).reshape(12, 3, 8)

    cropped, cropped_grid = crop_to_content(volumes, grid, margin=2)
    reduced, reduced_grid = subsample(cropped, cropped_grid)

    assert cropped_grid.shape == (16, 7, 10)
    assert reduced_grid.shape == (6, 4, 10)
    expected = interpolate_trilinear(volumes[0], grid, compute_grid_points(reduced_grid))
    assert_allclose(reduced[0], expected, atol=1e-2)
