"""Linear models that can be averaged over sites, because their confound terms need no knots.

A spline's knots are values of individual subjects, and differ between sites. So the weights are
fitted beside the usual splines, but a prediction is adjusted linearly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.confounds.basis import Confound, ConfoundBasis
from bids_wrapi.confounds.regression import ConfoundRegressor
from bids_wrapi.dataset.levels import get_level_key
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.predictor import FeatureWeights, Predictor

# A category of fewer subjects gets no effect, which would describe those individuals.
MIN_CATEGORY_SIZE = 5
# A numeric confound's valid range, in standard deviations on either side of a site's mean.
RANGE_HALF_WIDTH = 3


class ConfoundEffect(NamedTuple):
    """A confound's additive effect, which is 0 for the average subject.

    Attributes
    ----------
    name
    categories
        Empty for a number.
    mean, sd
        Of a number; otherwise 0.
    in_maps, in_target : shape (n_categories or 1, n_outputs)
        The effect of each category, or of one unit, as in `Predictor`.
    """

    name: str
    categories: list[str]
    mean: float
    sd: float
    in_maps: Floats
    in_target: Floats

    def build_columns(self, values: Floats) -> Floats:
        """Convert numbers or category indices (n_samples,) to (n_samples, n_categories or 1)."""
        if self.categories:
            return 1.0 * (values[:, None] == np.arange(len(self.categories)))
        return values[:, None] - self.mean


class LinearRule(NamedTuple):
    """The terms that convert weights @ maps to a model's output.

    Attributes
    ----------
    intercept : shape (n_outputs,)
    baseline
        The mean of a numeric target; 0 for classes.
    effects
        One for each confound.
    """

    intercept: Floats
    baseline: float
    effects: list[ConfoundEffect]

    def predict(self, products: Floats, design: Design) -> tuple[Floats, Floats]:
        """Return the outputs and the baselines; like `products`, (n_outputs, n_samples)."""
        outputs = products + self.intercept[:, None]
        baselines = np.full(products.shape, self.baseline)
        for effect, confound in zip(self.effects, design.confounds, strict=True):
            columns = effect.build_columns(confound.values)
            outputs += (columns @ (effect.in_target - effect.in_maps)).T
            baselines += (columns @ effect.in_target).T
        return outputs, baselines


def fit_linear_rule(
    products: Floats, design: Design, threshold: Floats | float = 0.0
) -> LinearRule:
    """Regress a model's weights @ maps, and a numeric target, on the confounds within sites.

    Parameters
    ----------
    products : shape (n_outputs, n_samples)
    threshold : shape (n_outputs,)
        A classifier's threshold, relative to its output at the mean map. The rule moves it to 0.
    """
    encodings = [_build_encoding(confound, design.groups) for confound in design.confounds]
    effects = [_describe_confound(confound) for confound in design.confounds]
    columns = [
        effect.build_columns(confound.values) @ encoding
        for effect, confound, encoding in zip(effects, design.confounds, encodings, strict=True)
    ]
    sites = design.sites[:, None] == np.unique(design.sites)
    pseudoinverse = ConfoundRegressor(np.hstack([*columns, sites]), len(sites)).pseudoinverse
    target = np.zeros_like(products) if design.n_classes else design.target[None]
    centered = products - products.mean(axis=1, keepdims=True)
    start = 0
    for index, encoding in enumerate(encodings):
        projection = encoding @ pseudoinverse[start : start + len(encoding)]
        in_target = projection @ (target - target.mean()).T
        effects[index] = effects[index]._replace(
            in_maps=projection @ centered.T, in_target=in_target
        )
        start += len(encoding)
    baseline = float(target.mean())
    return LinearRule(baseline - threshold - products.mean(axis=1), baseline, effects)


def build_average_predictor(
    rules: Sequence[LinearRule],
    fractions: Floats,
    features: dict[str, FeatureWeights],
    is_classifier: bool,
) -> Predictor:
    """Build the predictor whose output is the weighted mean of the sites' outputs.

    Parameters
    ----------
    rules
        With the same confounds. A category that a site lacks has no effect in that site's output.
    fractions : shape (n_sites,)
        They sum to 1.
    features
        With the weighted mean of the sites' weights.
    """
    intercept = fractions @ [rule.intercept for rule in rules]
    baseline = float(fractions @ [rule.baseline for rule in rules])
    bases = []
    coefficients: list[Floats] = [np.empty((2, 0, len(intercept)))]
    for index, first in enumerate(rules[0].effects):
        average = _average_categories if first.categories else _average_lines
        basis, at_points = average([rule.effects[index] for rule in rules], fractions)
        # The basis's columns are centered, so the effect at its means moves to the constants.
        in_maps, in_target = basis.means @ at_points
        intercept += in_target - in_maps
        baseline += in_target[0]
        bases.append(basis)
        coefficients.append(at_points)
    in_maps, in_target = np.concatenate(coefficients, axis=1)
    return Predictor(
        features=features,
        intercept=intercept,
        mean_output=np.full(len(intercept), baseline),
        mean_target=float(baseline),
        threshold=np.zeros(len(intercept)) if is_classifier else None,
        confounds=bases,
        site=None,
        in_maps=in_maps,
        in_target=in_target,
        new_site_gain=1.0,
    )


def _describe_confound(confound: Confound) -> ConfoundEffect:
    """Return a confound's effect without its coefficients."""
    mean, sd = (0, 0) if confound.levels else (confound.values.mean(), confound.values.std())
    empty = np.empty(0)
    return ConfoundEffect(
        confound.name, list(confound.levels), float(mean), float(sd), empty, empty
    )


def _build_encoding(confound: Confound, groups: Ints) -> Floats:
    """Return each category's centered regressors, 0 for a rare one; [[1]] for a number."""
    if not confound.levels:
        return np.ones((1, 1))
    is_member = confound.values == np.arange(len(confound.levels))[:, None]
    is_common = np.array([len(set(groups[row])) >= MIN_CATEGORY_SIZE for row in is_member])
    sizes = is_member.sum(axis=1) * is_common
    return (np.eye(len(sizes)) - sizes / max(sizes.sum(), 1)) * is_common[:, None]


def _average_lines(
    effects: Sequence[ConfoundEffect], fractions: Floats
) -> tuple[ConfoundBasis, Floats]:
    """Return a two-knot basis, and the mean (in_maps, in_target) there, (2, 2, n_outputs)."""
    means = np.array([effect.mean for effect in effects])
    half_widths = np.array([RANGE_HALF_WIDTH * effect.sd or 1 for effect in effects])
    knots = np.array([(means - half_widths).min(), (means + half_widths).max()])
    position = (fractions @ means - knots[0]) / np.ptp(knots)
    at_knots = [
        effect.build_columns(knots) @ [effect.in_maps, effect.in_target] for effect in effects
    ]
    basis = ConfoundBasis(effects[0].name, knots, np.array([1 - position, position]))
    return basis, np.tensordot(fractions, at_knots, axes=1)


def _average_categories(
    effects: Sequence[ConfoundEffect], fractions: Floats
) -> tuple[ConfoundBasis, Floats]:
    """Return a basis of all categories, and the mean effects (2, n_categories, n_outputs)."""
    name = effects[0].name
    spellings: dict[str, str] = {}
    totals: dict[str, Floats] = {}
    for effect, fraction in zip(effects, fractions, strict=True):
        by_category = np.stack([effect.in_maps, effect.in_target], axis=1)
        for category, values in zip(effect.categories, by_category, strict=True):
            key = get_level_key(name, category)
            spellings.setdefault(key, category)
            totals[key] = totals.get(key, 0) + fraction * values
    count = len(totals)
    points = np.arange(count, dtype=float)
    basis = ConfoundBasis(name, points, np.full(count, 1 / count), tuple(spellings.values()))
    return basis, np.stack(list(totals.values()), axis=1)
