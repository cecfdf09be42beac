import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import map_coordinates

from bids_wrapi.preprocessing.registration.fields import (
    GridTransfer,
    invert_displacement,
    sample_field,
    transport_momentum,
)
from bids_wrapi.preprocessing.registration.metric import Metric, Regularization
from tests.preprocessing.registration.phantoms import draw_smooth_field

SHAPE = (9, 10, 12)
SPACING = 4.0


def sample_with_scipy(field, coordinates, order=1, **options):
    components = np.moveaxis(field, -1, 0)
    values = [
        map_coordinates(c, coordinates, order=order, mode="grid-wrap", **options)
        for c in components
    ]
    return np.stack(values, axis=-1)


def displace_nodes(displacement):
    return np.indices(SHAPE) + np.moveaxis(displacement[..., ::-1], -1, 0) / SPACING


def differentiate(field, axis):
    return (np.roll(field, -1, axis) - np.roll(field, 1, axis)) / (2 * SPACING)


def test_sample_field_matches_scipy_across_the_periodic_boundary():
    rng = np.random.default_rng(0)
    field, displacement = rng.normal(0, [[[[[1]]]], [[[[60]]]]], (2, *SHAPE, 3)).astype(np.float32)

    expected = sample_with_scipy(field, displace_nodes(displacement))
    assert_allclose(sample_field(field, displacement, SPACING), expected, atol=1e-4)


def test_transport_momentum_is_the_adjoint_of_the_velocity_pullback():
    rng = np.random.default_rng(0)
    momentum, velocity = rng.standard_normal((2, *SHAPE, 3)).astype(np.float32)
    displacement = draw_smooth_field(rng, SHAPE, 5)
    derivatives = np.stack([differentiate(displacement, axis) for axis in (2, 1, 0)], axis=-1)
    sampled = sample_with_scipy(velocity, displace_nodes(displacement))
    pulled = np.linalg.solve(np.eye(3) + derivatives, sampled[..., None])[..., 0]

    transported = transport_momentum(momentum, displacement, SPACING)
    assert np.vdot(transported, velocity) == pytest.approx(np.vdot(momentum, pulled), rel=1e-3)


def test_transport_momentum_stays_bounded_where_the_deformation_is_singular():
    displacement = np.zeros((*SHAPE, 3), np.float32)
    displacement[4, 5, [4, 6], 0] = SPACING, -SPACING  # three nodes meet in one point

    transported = transport_momentum(np.ones_like(displacement), displacement, SPACING)

    assert np.abs(transported).max() < 20


def test_invert_displacement_composes_to_the_identity():
    displacement = draw_smooth_field(np.random.default_rng(0), SHAPE, 7)

    inverse = invert_displacement(displacement, SPACING)

    error = inverse + sample_with_scipy(displacement, displace_nodes(inverse))
    assert np.abs(error).max() < 0.01


def test_grid_transfer_evaluates_a_b_spline_and_restricts_by_the_adjoint():
    rng = np.random.default_rng(0)
    fine_shape = tuple(2 * length for length in SHAPE)
    coarse = rng.standard_normal((*SHAPE, 3)).astype(np.float32)
    fine = rng.standard_normal((*fine_shape, 3)).astype(np.float32)
    transfer = GridTransfer(SHAPE, fine_shape)

    nodes = np.indices(fine_shape) / 2
    expected = sample_with_scipy(coarse, nodes, order=2, prefilter=False)
    assert_allclose(transfer.upsample(coarse), expected, atol=1e-5)
    adjoint_product = 8 * np.vdot(transfer.restrict(fine), coarse)
    assert adjoint_product == pytest.approx(np.vdot(fine, expected), rel=1e-3)


def test_compute_momentum_is_the_gradient_of_the_finite_difference_energy():
    rng = np.random.default_rng(0)
    weights = Regularization(0.002, 0.03, 0.7, 0.2)
    velocity, direction = rng.standard_normal((2, *SHAPE, 3))

    def compute_energy(field):
        forward = [(np.roll(field, -1, axis) - field) / SPACING for axis in range(3)]
        laplacian = sum((d - np.roll(d, 1, axis)) / SPACING for axis, d in enumerate(forward))
        divergence = sum(differentiate(field[..., 2 - axis], axis) for axis in range(3))
        terms = field, forward, laplacian, divergence
        return sum(w * np.square(term).sum() for w, term in zip(weights, terms, strict=True)) / 2

    momentum = Metric(weights, SHAPE, SPACING).compute_momentum(velocity.astype(np.float32))
    # A central difference is exact for a quadratic.
    expected = (compute_energy(velocity + direction) - compute_energy(velocity - direction)) / 2
    assert np.vdot(momentum, direction) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("shift", [0.0, 0.01])
def test_compute_velocity_inverts_the_shifted_operator(shift):
    velocity = np.random.default_rng(0).standard_normal((*SHAPE, 3)).astype(np.float32)
    metric = Metric(Regularization(), SHAPE, SPACING)

    momentum = metric.compute_momentum(velocity) + np.float32(shift) * velocity
    assert_allclose(metric.compute_velocity(momentum, shift), velocity, atol=1e-4)
