import numpy as np
from numpy.testing import assert_allclose

from bids_wrapi.model_selection.mixed_splits import draw_mixed_site_splits
from tests.model_selection.designs import make_design


def test_draw_mixed_site_splits_stratifies_by_class_and_subgroup():
    design = make_design(np.tile([0, 0, 1, 1, 1, 1], 4), range(24), n_classes=2)
    sides = draw_mixed_site_splits(
        design, np.arange(12), np.arange(12, 24), 10, np.random.default_rng(0)
    )
    assert len({tuple(side) for side in sides}) > 10
    for first, second in zip(sides[::2], sides[1::2], strict=True):
        assert sorted([*first, *second]) == list(range(24))
        assert_allclose(
            np.bincount(2 * (first >= 12) + design.target[first].astype(int)), [2, 4, 2, 4]
        )


def test_draw_mixed_site_splits_gives_shared_subjects_to_both_sides():
    design = make_design(np.arange(16), np.tile(range(8), 2))
    for side in draw_mixed_site_splits(
        design, np.arange(8), np.arange(8, 16), 5, np.random.default_rng(0)
    ):
        assert sorted(design.subjects[side]) == list(range(8))
        assert (side < 8).sum() == 4
