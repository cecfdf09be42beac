"""The saved model's calibration, and the intervals at held-out sites."""

import numpy as np
from numpy.testing import assert_array_equal

from benchmarks.saved_models import draw_noise, draw_pattern, fit_maps, make_design
from bids_wrapi.analyses.uncertainty import Calibration, widen_new_site_sd

SITES = np.repeat(np.arange(4), 12)


def simulate_sites():
    """Return maps and a target, where the scanners shift the maps along the target's pattern."""
    rng = np.random.default_rng(0)
    target = rng.normal(size=len(SITES))
    shifted = target + np.array([-2, 2, -2, 2])[SITES]
    maps = draw_noise(rng, len(SITES)) + 6 * np.outer(shifted, draw_pattern(rng))
    return maps + 3 * draw_noise(rng, 4)[SITES], target


def compute_sd(maps, target):
    fit = fit_maps(maps, make_design(target, sites=SITES), cv="site")
    own = np.sqrt(fit.held_out.variances[0, 0])
    return fit, own, widen_new_site_sd(fit, own)


def test_widen_new_site_sd_covers_site_offsets():
    maps, target = simulate_sites()

    fit, own, widened = compute_sd(maps, target)

    errors = np.abs(fit.held_out.predictions[0] - target)
    assert np.mean(errors <= 1.96 * own) < 0.9 < np.mean(errors <= 1.96 * widened)


def test_widen_new_site_sd_ignores_held_out_targets():
    maps, target = simulate_sites()

    before, after = (compute_sd(maps, y)[2] for y in (target, target + 5 * (SITES == 0)))

    assert_array_equal(before[SITES == 0], after[SITES == 0])
    assert (before != after)[SITES != 0].all()


def test_calibration_separates_known_from_new_sites_under_any_cv():
    maps, target = simulate_sites()
    design = make_design(target, sites=SITES)
    keys = list(map(str, range(len(target))))

    by_site, by_fold = (
        Calibration.compute(fit_maps(maps, design, cv=cv)).build_uncertainty(keys)
        for cv in ("site", "kfold:10")
    )

    assert by_site == by_fold
    assert by_site.prediction_sd.new_site > 2 * by_site.prediction_sd.pooled
