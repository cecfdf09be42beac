"""Simulated studies for which the right answer is known, shared with the tests."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from bids_wrapi.analyses.agreement import Agreement
from bids_wrapi.analyses.comparison import SubgroupComparison
from bids_wrapi.analyses.model import Model
from bids_wrapi.analyses.omnibus import OmnibusTest
from bids_wrapi.analyses.pipeline import run_analyses
from bids_wrapi.analyses.plan import Plan
from bids_wrapi.analyses.regions import Regions
from bids_wrapi.analyses.registry import ANALYSES
from bids_wrapi.config import Settings
from bids_wrapi.dataset.samples import Samples
from bids_wrapi.estimators import ESTIMATORS
from bids_wrapi.estimators.base import Task
from bids_wrapi.features.assembly import create_empty_feature
from bids_wrapi.model_selection.cross_validation import KernelPipeline
from bids_wrapi.model_selection.scoring import compute_scores
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.simulation.anatomy import load_anatomy
from bids_wrapi.simulation.study import AGING_REGIONS, SimulatedStudy, Site, Study, simulate
from bids_wrapi.stats.pvalues import PermutationTest, compute_family_wise_p
from bids_wrapi.workflows.jobs import plan_models

OTHER_REGIONS = tuple(
    f"{name}_{side}"
    for name in ("Precuneus", "Occipital_Mid", "Postcentral", "Cerebelum_Crus1")
    for side in "LR"
)


class OneSplitComparison(SubgroupComparison):
    """The comparison with a single mixed-site split, since splits enter no p-value."""

    max_split_count = 1


class RegionScoresOnly(Regions):
    """The regional scores that are compared, without the other columns of their table."""

    def add_columns(self, model, feature):
        """Add nothing."""


# The analyses that give the p-values of a model and of a comparison.
TESTED_ANALYSES = (OmnibusTest, RegionScoresOnly, OneSplitComparison)


@dataclass(frozen=True)
class Scenario:
    """A study to simulate and its options. Every map is a sample, as with --repeats samples."""

    study: Study
    options: dict = field(default_factory=dict)
    voxel_mm: int = 12

    def simulate(self, seed: int) -> SimulatedStudy:
        """Simulate the study."""
        return simulate(self.study, load_anatomy(self.voxel_mm), seed)

    def run(self, seed: int, analyses=TESTED_ANALYSES, **options) -> Model:
        """Simulate and analyze the study with one seed, and return the pooled model."""
        defaults = {
            "target": self.study.driver,
            "site": "site",
            "n_permutations": 99,
            "seed": seed,
            "localize": ("none",),
        }
        settings = Settings(**defaults | self.options | options)
        return analyze_simulated(self.simulate(seed), settings, analyses)


def plan_simulated(simulated: SimulatedStudy, settings: Settings) -> Plan:
    """Build the samples table of a simulated study, and plan its analysis."""
    table = simulated.table
    subjects = table.drop_duplicates("participant_id").set_index("participant_id")
    quantile = subjects.groupby("site")["age"].rank(pct=True, method="first")
    table = table.assign(
        tercile=np.digitize(table["participant_id"].map(quantile), [0.34, 0.67]).astype(str)
    )
    target, classes = table[settings.target].to_numpy(), ()
    if target.dtype != float:
        target, classes = pd.factorize(table[settings.target], sort=True)
    groups = pd.factorize(table[settings.family or "participant_id"])[0]
    confounds = {spec.variable: table[spec.variable] for spec in settings.confounds}
    samples = Samples(
        table, target.astype(float), tuple(classes), {}, groups, [], [], [], confounds
    )
    if settings.reference:
        is_reference = table[settings.reference.variable].isin(settings.reference.values)
        samples = replace(samples, is_reference=is_reference.to_numpy())
    return plan_models(samples, settings)


def score_pooled_model(simulated: SimulatedStudy, settings: Settings) -> PermutationTest:
    """Cross-validate the planned pooled model, and return its primary score."""
    plan, maps = plan_simulated(simulated, settings), simulated.maps.astype(float)
    maps -= maps.mean(axis=0)
    search, model = plan.build_search([(np.array([0]), 0.0)]), plan.models[0]
    pipeline = KernelPipeline(search, (maps @ maps.T)[None], plan.design)
    held_out = pipeline.cross_validate(model.targets, model.folds, Executor())
    scores = compute_scores(model.targets, held_out, plan.classes, plan.design.sites)
    return next(iter(scores.values()))


def analyze_simulated(simulated: SimulatedStudy, settings: Settings, analyses=ANALYSES) -> Model:
    """Run the group level from the samples table on, and return the pooled model."""
    plan, atlas = plan_simulated(simulated, settings), simulated.anatomy.atlas
    with tempfile.TemporaryDirectory() as directory:
        feature = create_empty_feature(
            "gm", len(simulated.table), simulated.anatomy.voxels, [atlas], plan, Path(directory)
        )
        for store in feature.stores:
            store.write_rows(0, simulated.maps)
        return run_analyses(plan, [feature], Executor(), analyses)[0]


def get_agreement(pooled: Model) -> Agreement:
    """Return the comparison of the subgroups in the only feature and atlas."""
    return pooled.get_analysis(SubgroupComparison).agreements[0]


def collect_p_values(pooled: Model) -> dict[str, float]:
    """Collect the p-values of the pooled model, of the first subgroup and of the first pair."""
    pair = get_agreement(pooled).pairs[0]
    return {name: score.p for name, score in pooled.scores.items()} | {
        "wilks": pooled.get_analysis(OmnibusTest).wilks_lambda.p,
        "group's lead": pooled.subgroups[0].primary_score.p,
        "p_similar": pair.distance.p,
        "p_dissimilar": pair.far_distance.p,
        "p_similar_z": pair.distance_z.p,
        "p_different": pair.difference.p,
    }


def compute_min_corrected_p(n_dropped: int, seed: int, n_permutations: int = 99) -> float:
    """Return the smallest corrected p of five analyses of one study without signal.

    Two of the analyses lack the first `n_dropped` subjects.
    """
    simulated = simulate(Study((Site("A", 24),), loss=0), load_anatomy(20), seed)
    subset = replace(simulated, table=simulated.table[n_dropped:], maps=simulated.maps[n_dropped:])
    runs = [
        (simulated, "diagnosis", "svm"),
        (simulated, "diagnosis", "lda"),
        (simulated, "age", "gp"),
    ]
    runs += [(subset, "diagnosis", "ridge"), (subset, "age", "ridge")]
    options = {
        "cv": "kfold:3",
        "seed": seed,
        "n_permutations": n_permutations,
        "localize": ("none",),
    }
    scores = [
        score_pooled_model(study, Settings(target=target, machine=machine, **options))
        for study, target, machine in runs
    ]
    return min(compute_family_wise_p(scores))


def compute_planted_share(pooled: Model, scenario: Scenario, score: str) -> float:
    """Compute the share of the best regions, by `z` or `nw`, that are planted ones."""
    names = np.array(list(load_anatomy(scenario.voxel_mm).atlas.names.values()))
    scores = getattr(pooled.regions["gm", "AAL"], score)[0, :-1]
    return float(np.isin(names[np.argsort(-scores)[: len(AGING_REGIONS)]], AGING_REGIONS).mean())


_A, _B = Site("A", 14), Site("B", 12)
_APART = (
    replace(_A, ages=(60, 72), patient_share=0.75, scanner=0.1),
    replace(_B, ages=(70, 86), patient_share=0.3, scanner=0.1),
)
_DESIGNS = {
    "one map a subject": (Study((_A, _B)), {}),
    "three correlated maps a subject": (Study((_A, _B), n_sessions=3), {"cv": "kfold:4"}),
    "twins": (
        Study((Site("A", 16), Site("B", 16)), twins=True),
        {"family": "family", "cv": "kfold:4"},
    ),
    "target and images differ by site": (Study(_APART), {"cv": "kfold:4"}),
    "two groups of the same subjects": (
        Study((Site("A", 18),), contrasts=("x", "y")),
        {"compare": "contrast", "cv": "kfold:4"},
    ),
}
_CONDITIONS = Study((_A, _B), "contrast", loss=0, contrasts=("x", "y"))

NO_SIGNAL = {
    f"{name}, {driver}": Scenario(replace(study, driver=driver, loss=0), options)
    for name, (study, options) in _DESIGNS.items()
    for driver in ("diagnosis", "age")
} | {
    "conditions within subject": Scenario(_CONDITIONS),
    "conditions in two sessions, compared": Scenario(
        replace(_CONDITIONS, sites=(_A,), n_sessions=2), {"compare": "session"}
    ),
    "conditions in twins, two sessions": Scenario(
        replace(_CONDITIONS, sites=(_B, replace(_B, name="C")), twins=True, n_sessions=2),
        {"family": "family"},
    ),
}

NO_SIGNAL |= {
    f"{name}, rvm": replace(
        scenario, options=scenario.options | {"machine": "rvm", "cv": "kfold:4"}
    )
    for name, scenario in NO_SIGNAL.items()
    if name.endswith(", age")
}

# Each machine on a design with every difficulty but families: unlike sites, and repeated maps.
_HARD = Study(_APART, loss=0, n_sessions=2)
EVERY_ESTIMATOR = {
    f"{name}, {kind}": Scenario(
        _HARD, {"machine": name, "target": target, "cv": "kfold:3"}, voxel_mm=20
    )
    for name, estimator in ESTIMATORS.items()
    for kind, target, n_classes in (
        ("numbers", "age", 0),
        ("two classes", "diagnosis", 2),
        ("three classes", "tercile", 3),
    )
    if Task.from_class_count(n_classes) in estimator.tasks
} | {
    "svm, C tuned": Scenario(
        _HARD, {"target": "diagnosis", "svm_c": (0.1, 10), "cv": "kfold:3"}, voxel_mm=20
    )
}

_QUICK = {"cv": "kfold:3"}
_LARGE, _SMALL = Site("A", 40), Site("B", 15)
_UNLIKE = (
    replace(_LARGE, patient_share=0.3, regional_noise=0.3, scanner=0.1),
    replace(_SMALL, noise=0.16, ages=(70, 80), regional_noise=0.3, scanner=0.1),
)
# Smooth noise is the hard case: with many independent voxels the test is conservative.
EQUAL_PATTERNS = {
    name: Scenario(replace(study, noise_fwhm_mm=40), _QUICK | options)
    for name, (study, options) in {
        "unequal size": (Study((_LARGE, _SMALL)), {}),
        "the small site noisier": (Study((_LARGE, replace(_SMALL, noise=0.2))), {}),
        "the large site noisier": (Study((replace(_LARGE, noise=0.2), _SMALL)), {}),
        "unequal age range": (Study((_LARGE, replace(_SMALL, ages=(70, 78)))), {}),
        "all of these, and regional noise": (Study(_UNLIKE), {}),
        "the same, with unequal class shares": (Study(_UNLIKE, "diagnosis"), {}),
        "the same, in two sessions": (Study(_UNLIKE, "diagnosis", n_sessions=2), {}),
        "the same, with conditions": (Study(_UNLIKE, "contrast", contrasts=("x", "y")), {}),
        "groups with unlike shares of two sites": (
            Study(
                tuple(
                    replace(site, n_subjects=24, patient_share=share)
                    for site, share in zip(_APART, (0.9, 0.5), strict=True)
                )
            ),
            {"compare": "diagnosis"},
        ),
        "two groups of the same subjects": (
            Study((Site("A", 24),), contrasts=("x", "y")),
            {"compare": "contrast"},
        ),
    }.items()
}


def _make_planted(driver: str, loss: float, regions_b: tuple[str, ...]) -> Scenario:
    sites = (Site("A", 30), Site("B", 30, regions=regions_b))
    return Scenario(Study(sites, driver, loss), {"cv": "kfold:3"}, voxel_mm=8)


PLANTED = {
    f"{kind}, {driver}": _make_planted(driver, loss, regions)
    for kind, regions in (("equal sites", AGING_REGIONS), ("different sites", OTHER_REGIONS))
    for driver, loss in (("diagnosis", 0.1), ("age", 0.07))
}
