"""Simulated studies with confounds, scanners and many sites, shared with the tests."""

from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from benchmarks.scenarios import OTHER_REGIONS, Scenario, get_agreement
from bids_wrapi.analyses.comparison import SubgroupComparison
from bids_wrapi.analyses.omnibus import OmnibusTest
from bids_wrapi.config.values import ConfoundSpec, Selection
from bids_wrapi.simulation.study import AGING_REGIONS, Site, Study

SHAPES = {"straight": lambda age: age, "curved": lambda age: 1.1 * (age**2 - 1)}


@dataclass(frozen=True)
class Confounded(Scenario):
    """The target follows age, sex and site, and so do the maps.

    `score` is a number and `status` a class. With contrasts, `motion` is higher in the first.
    effect : the share of grey matter that one unit of the target itself takes from its regions
    link : how much the confounds add to the target, whose own noise is 1
    gains : of each site's scanner
    """

    shape: str = "curved"
    link: float = 1.0
    effect: float = 0.0
    site_shift: float = 0.0
    gains: dict = field(default_factory=dict)

    def simulate(self, seed):
        """Simulate the study."""
        simulated = super().simulate(seed)
        table, anatomy = simulated.table, simulated.anatomy
        rng = np.random.default_rng([seed, 1])

        def draw_effects(column):
            groups = table.groupby(column).ngroup().to_numpy()
            return rng.normal(size=groups.max() + 1)[groups]

        aging, is_male = (
            SHAPES[self.shape]((table["age"].to_numpy() - 73) / 7.5),
            draw_effects("family") > 0,
        )
        first = (table["contrast"] == (*self.study.contrasts, None)[0]).to_numpy()
        motion = first + 0.7 * rng.normal(size=len(table)) + draw_effects("participant_id")
        shift = self.site_shift * (table.groupby("site").ngroup().to_numpy() % 2 - 0.5)
        score = self.link * (aging + is_male - 0.5) + shift + draw_effects("participant_id")
        is_high = table.assign(score=score).groupby("participant_id")["score"].transform("mean") > 0
        table = table.assign(
            score=score,
            status=np.where(is_high, "high", "low"),
            sex=np.where(is_male, "M", "F"),
            motion=motion,
        )

        dose = {"score": score, "status": 2.0 * is_high, "contrast": first}[self.options["target"]]
        site_masks = np.array([anatomy.get_region_mask(site.regions) for site in self.study.sites])
        names = [site.name for site in self.study.sites]
        change = (
            self.effect * np.asarray(dose)[:, None] * site_masks[table["site"].map(names.index)]
        )
        change += 0.08 * np.outer(aging, anatomy.get_region_mask(AGING_REGIONS + OTHER_REGIONS))
        change += 0.05 * np.outer(is_male, anatomy.get_region_mask(OTHER_REGIONS))
        if self.study.contrasts:
            change += 0.08 * np.outer(motion, anatomy.get_region_mask(OTHER_REGIONS))
        gains = table["site"].map(self.gains).fillna(1).to_numpy()[:, None]
        maps = gains * (simulated.maps - anatomy.gray_matter * change)
        return replace(simulated, table=table, maps=maps.astype(np.float32))


def make_confounded(study, target, confounds="age sex", options=(), **attributes):
    """Make a scenario whose `confounds`, separated by spaces, are regressed out."""
    specs = tuple(map(ConfoundSpec, confounds.split()))
    all_options = {"target": target, "confounds": specs, "cv": "kfold:4", **dict(options)}
    return Confounded(
        replace(study, loss=0), all_options, attributes.pop("voxel_mm", 20), **attributes
    )


def make_sites(count, n_subjects):
    """Make sites of equal size, each with a scanner effect."""
    return tuple(Site(f"S{i:02d}", n_subjects, scanner=0.1) for i in range(count))


_TARGETS = {"numbers": "score", "classes": "status"}
_TWO = Study((Site("A", 30, scanner=0.1), Site("B", 24, ages=(64, 86), scanner=0.1)))
_THREE = Study((*_TWO.sites, Site("C", 20, noise=0.12, scanner=0.1)))
_GAINS = {"B": 1.3, "S01": 1.3, "S02": 0.8}

# Only confounds or sites link the maps to the target.
LINKED = {
    f"{name}, {kind}": make_confounded(study, target, **attributes)
    for name, (study, attributes) in {
        "straight confound": (_TWO, {"shape": "straight"}),
        "curved confound": (_TWO, {}),
        "curved, 200 subjects": (Study(make_sites(2, 100)), {}),
        "curved, two sessions": (replace(_TWO, n_sessions=2), {}),
        "curved, twins": (
            Study(make_sites(2, 40), twins=True),
            {"options": {"family": "family", "machine": "ridge"}},
        ),
        **{
            f"{name}, harmonize {harmonize}{cv}": (
                _THREE,
                {
                    "options": {"harmonize": harmonize} | ({"cv": "site"} if cv else {}),
                    "site_shift": 1.2,
                    "gains": _GAINS,
                    **attributes,
                },
            )
            for name, cv, attributes in (
                ("site", "", {"confounds": "", "link": 0}),
                ("site and confounds", "", {}),
                ("site and confounds", ", cv site", {}),
            )
            for harmonize in ("none", "mean", "combat")
        },
    }.items()
    for kind, target in _TARGETS.items()
} | {
    "motion differs between conditions": make_confounded(
        replace(_TWO, contrasts=("x", "y")), "contrast", "motion"
    )
}


# Each left-out site's effect comes from its controls, or from its women.
LINKED |= {
    f"site, harmonize combat, cv site, reference, {kind}": make_confounded(
        Study((Site("A", 44, scanner=0.1), Site("B", 40, scanner=0.1), Site("C", 40, scanner=0.1))),
        target,
        "",
        {"harmonize": "combat", "cv": "site", "reference": reference},
        site_shift=0.6,
        gains=_GAINS,
        link=0,
    )
    for kind, target, reference in (
        ("numbers", "score", Selection("sex", ("F",))),
        ("classes", "status", Selection("status", ("low",))),
    )
}

# Smooth noise is the hard case for the test of a difference.
_MANY = Study(make_sites(8, 20), noise_fwhm_mm=40)
_COMBAT = {"harmonize": "combat"}
EQUAL_SITES = {
    f"{name}, {kind}": make_confounded(study, target, effect=0.03, **attributes)
    for name, (study, attributes) in {
        "two sites, confounds": (replace(_TWO, noise_fwhm_mm=40), {}),
        "eight sites, confounds": (_MANY, {}),
        "eight sites, rough noise": (replace(_MANY, noise_fwhm_mm=10), {"voxel_mm": 12}),
        "gain of 1.3, combat": (
            replace(_TWO, noise_fwhm_mm=40),
            {"gains": _GAINS, "options": _COMBAT},
        ),
        "eight sites, gains, combat": (_MANY, {"gains": _GAINS, "options": _COMBAT}),
    }.items()
    for kind, target in _TARGETS.items()
}

# The first site has its effect in other regions than the rest.
DEVIATING_SITE = {
    kind: make_confounded(
        Study((replace(make_sites(1, 30)[0], regions=OTHER_REGIONS), *make_sites(6, 30)[1:])),
        target,
        effect=0.06,
        voxel_mm=12,
    )
    for kind, target in _TARGETS.items()
}


def _find_min_p(tests):
    return np.nanmin([1.0, *(test.p_fwe for test in tests)])


def collect_linked_p_values(pooled):
    """Collect the p-values that a confound or a site could make too small."""
    values = {
        "lead": pooled.primary_score.p,
        "pooled": list(pooled.scores.values())[1].p,
        "wilks": pooled.get_analysis(OmnibusTest).wilks_lambda.p,
    }
    if pooled.find_analysis(SubgroupComparison):
        agreement = get_agreement(pooled)
        values |= {
            "site's lead": pooled.subgroups[0].primary_score.p,
            "all similar": agreement.distance_z.p,
            "any pair similar": _find_min_p(pair.distance_z for pair in agreement.pairs),
            "any site similar": _find_min_p(test.distance_z for test in agreement.against_rest),
        }
    return values


def collect_difference_p_values(pooled):
    """Collect the p-values of a difference between sites."""
    if not pooled.find_analysis(SubgroupComparison):  # a site had too few of one class
        return {}
    agreement = get_agreement(pooled)
    return {
        "at all": agreement.p_different,
        "first pair": agreement.pairs[0].difference.p,
        "any pair": _find_min_p(pair.difference for pair in agreement.pairs),
        "any site": _find_min_p(test.difference for test in agreement.against_rest),
        "any region": _find_min_p(chain(*agreement.regional_differences.values())),
    }


def detect_deviating_site(scenario, seed):
    """Return which tests detect that the first site differs, and which reject falsely."""
    agreement = get_agreement(scenario.run(seed))
    anatomy = scenario.simulate(seed).anatomy
    planted = np.isin(list(anatomy.atlas.names.values()), AGING_REGIONS + OTHER_REGIONS)
    tests = agreement.regional_differences.values()
    regions = np.any([[test.p_fwe <= 0.05 for test in row] for row in tests], axis=0)
    equal_pairs = agreement.pairs[len(agreement.models) - 1 :]
    return {
        "at all": agreement.p_different <= 0.05,
        "that site": agreement.against_rest[0].difference.p_fwe <= 0.05,
        "share of its regions": regions[planted].mean(),
        "any pair of equal sites": _find_min_p(pair.difference for pair in equal_pairs) <= 0.05,
        "any other region": regions[~planted].any(),
    }
