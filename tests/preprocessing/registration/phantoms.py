"""Small synthetic shapes with known deformations."""

import numpy as np
from nibabel.affines import from_matvec
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from bids_wrapi.preprocessing.registration.geodesic import ShootingTemplate
from bids_wrapi.preprocessing.registration.metric import Regularization
from bids_wrapi.preprocessing.registration.shooting import SubjectTissues
from bids_wrapi.spaces.interpolation import compute_grid_points
from bids_wrapi.spaces.volume import VolumeSpace

GRID = VolumeSpace((32, 36, 30), from_matvec(2 * np.eye(3), [-31.0, -35.0, -29.0]))
POINTS = compute_grid_points(GRID)


def evaluate_ball(points, radius=17.0):
    """Return a white core in a gray shell, shape (2, n_points)."""
    distance = np.linalg.norm(points, axis=1)
    white = expit((0.6 * radius - distance) / 1.5)
    return np.array([expit((radius - distance) / 1.5) - white, white], np.float32)


def create_template(tissues=None):
    tissues = evaluate_ball(POINTS) if tissues is None else tissues
    return ShootingTemplate(tissues, GRID, Regularization())


def create_subject(points=POINTS, radius=17.0):
    return SubjectTissues(evaluate_ball(points, radius), GRID)


def draw_smooth_field(rng, shape, max_length):
    field = gaussian_filter(rng.standard_normal((*shape, 3)), 2.5, axes=(0, 1, 2), mode="wrap")
    return (field * max_length / np.linalg.norm(field, axis=-1).max()).astype(np.float32)
