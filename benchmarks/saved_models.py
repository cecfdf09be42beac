"""The calibration of saved models, and the error rates of the tests that use a fixed model.

    python -m benchmarks.saved_models intervals|demo|probabilities|sites|gaps|cross|regions
        [--trials N]
    BIDS_WRAPI_DATA=DIR python -m benchmarks.saved_models real|real-gaps

The maps are 200 features with a decaying spectrum. The tests share these simulations.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd

from bids_wrapi.analyses.applying.gaps import estimate_gap_difference
from bids_wrapi.analyses.cross_decoding.computation import fit_cross_decoding, predict_other_classes
from bids_wrapi.analyses.cross_decoding.planning import plan_cross_decoding
from bids_wrapi.analyses.model import Study, fit_model
from bids_wrapi.analyses.plan import make_plan
from bids_wrapi.analyses.uncertainty import Calibration, widen_new_site_sd
from bids_wrapi.config import Settings
from bids_wrapi.confounds.basis import Confound
from bids_wrapi.dataset.samples import Samples
from bids_wrapi.features.feature import Feature, KernelSource
from bids_wrapi.features.store import FeatureStore
from bids_wrapi.model_selection.cross_validation import KernelPipeline
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.metrics import compute_probability_scores
from bids_wrapi.model_selection.splitters import Fold
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.simulation.anatomy import load_anatomy
from bids_wrapi.simulation.demo import DEMO_STUDY
from bids_wrapi.simulation.study import simulate
from bids_wrapi.stats.regions import Parcellation

SPECTRUM = np.arange(1, 201) ** -0.4
EFFECTS = {"no signal": 0.0, "weak": 0.7, "strong": 2.0}
NEW_COUNT = 200


def draw_noise(rng, count):
    return rng.normal(size=(count, len(SPECTRUM))) * SPECTRUM


def draw_pattern(rng):
    pattern = rng.normal(size=len(SPECTRUM))
    return pattern / np.linalg.norm(pattern)


def make_design(target, n_classes=0, sites=None, harmonize="none"):
    rows = np.arange(len(target))
    sites = 0 * rows if sites is None else sites
    names = tuple(map(str, range(sites.max() + 1)))
    return Design(target, n_classes, rows, rows, sites, harmonize=harmonize, site_names=names)


def make_study(plan, maps):
    """Return the study of `plan` on one kernel, without feature stores."""
    search = plan.build_search([(np.array([0]), 0.0)])
    centered = maps - maps.mean(axis=0)
    pipeline = KernelPipeline(search, (centered @ centered.T)[None], plan.design)
    return Study(plan, [], pipeline, search.candidates, frozenset(), Executor())


def fit_maps(maps, design, **options):
    """Cross-validate a model of all of `design`, without permutations."""
    classes = tuple(map(str, range(design.n_classes)))
    plan = make_plan(design, classes, {}, Settings(n_permutations=0, **options))
    return fit_model(make_study(plan, maps), plan.models[0])


def train_and_apply(maps, design, is_new, **options):
    """Return the saved uncertainty of a model of the rest, and the new samples' outputs."""
    train, new = np.flatnonzero(~is_new), np.flatnonzero(is_new)
    training = design.take(train)
    names = tuple(design.site_names[site] for site in np.unique(training.sites))
    sites = np.unique(training.sites, return_inverse=True)[1]
    fit = fit_maps(maps[train], replace(training, sites=sites, site_names=names), **options)
    uncertainty = Calibration.compute(fit).build_uncertainty([f"{row:06d}" for row in train])
    pipeline = make_study(replace(fit.study.plan, design=design), maps).pipeline
    return uncertainty, pipeline.predict_fold(Fold(train, new))


def check_interval_coverage(seed, machine, count, cv, effect):
    """Return the fraction of new subjects inside their 95% prediction intervals."""
    rng = np.random.default_rng([seed, 1])
    target = rng.normal(size=count + NEW_COUNT)
    maps = draw_noise(rng, len(target)) + effect * np.outer(target, draw_pattern(rng))
    is_new = np.arange(len(target)) >= count
    uncertainty, new = train_and_apply(maps, make_design(target), is_new, machine=machine, cv=cv)
    errors = new.predictions[0] - target[is_new]
    return np.mean(np.abs(errors) <= 1.96 * uncertainty.prediction_sd.pooled)


def check_site_coverage(seed, site_count, scanner, harmonize):
    """Return the coverage at a new site, by the intervals for known sites and for new ones."""
    rng = np.random.default_rng([seed, 2])
    sites = np.repeat(np.arange(site_count + 1), 25)
    target = rng.normal(size=len(sites)) + 0.5 * rng.normal(size=site_count + 1)[sites]
    maps = draw_noise(rng, len(sites)) + 1.5 * np.outer(target, draw_pattern(rng))
    maps += scanner * draw_noise(rng, site_count + 1)[sites]
    design = make_design(target, sites=sites, harmonize=harmonize)
    uncertainty, new = train_and_apply(maps, design, sites == site_count, cv="kfold:5")
    errors = np.abs(new.predictions[0] - target[sites == site_count])
    scale = uncertainty.prediction_sd
    return np.mean(errors <= 1.96 * scale.pooled), np.mean(errors <= 1.96 * scale.new_site)


def predict_new_probabilities(seed, machine, effect, n_classes=2):
    """Return new subjects' classes, a third of them the first, and their probabilities."""
    rng = np.random.default_rng([seed, 3])
    target = np.minimum(np.arange(60 + NEW_COUNT) % 3, n_classes - 1)
    patterns = np.array([draw_pattern(rng) for _ in range(n_classes)])
    maps = draw_noise(rng, len(target)) + effect * patterns[target]
    is_new = np.arange(len(target)) >= 60
    design = make_design(1.0 * target, n_classes)
    uncertainty, new = train_and_apply(maps, design, is_new, machine=machine, cv="kfold:10")
    return target[is_new], uncertainty.probability.predict_proba(new.outputs[0])


class GapScenario(NamedTuple):
    """Controls that train the model, and patients, whose ages are in the controls' SDs."""

    control_count: int = 60
    patient_count: int = 40
    age_shift: float = 0.0
    patient_noise: float = 1.0
    effect: float = 1.5
    cv: str = "kfold:10"
    gap: float = 0.0


GAP_SCENARIOS = {
    "matched groups": GapScenario(),
    "patients 1 SD older": GapScenario(age_shift=1),
    "the same, kfold:3": GapScenario(age_shift=1, cv="kfold:3"),
    "the same, no signal, loso": GapScenario(30, age_shift=1, effect=0, cv="loso"),
    "15 patients with twice the noise": GapScenario(patient_count=15, patient_noise=2),
    "a true gap of 0.5 SD": GapScenario(gap=0.5),
}


def compare_simulated_gaps(seed, scenario):
    """Return the difference between the patients' gaps and the controls' held-out gaps."""
    rng = np.random.default_rng([seed, 4])
    is_patient = (
        np.arange(scenario.control_count + scenario.patient_count) >= scenario.control_count
    )
    ages = rng.normal(size=len(is_patient)) + scenario.age_shift * is_patient
    maps = draw_noise(rng, len(ages)) * np.where(is_patient, scenario.patient_noise, 1)[:, None]
    maps += scenario.effect * np.outer(ages + scenario.gap * is_patient, draw_pattern(rng))
    return compare_with_training(maps, make_design(ages), is_patient, scenario.cv, seed)


def compare_with_training(maps, design, is_patient, cv, seed):
    """Train on the controls, and test the patients' corrected gaps against their held-out ones."""
    uncertainty, new = train_and_apply(maps, design, is_patient, cv=cv)
    ages = design.target
    mean_age = ages[~is_patient].mean()
    predictions, baselines = values = np.empty((2, len(ages)))
    values[:, ~is_patient] = np.array(list(uncertainty.held_out.values())).T
    predictions[is_patient] = new.predictions[0]
    baselines[is_patient] = mean_age if new.baselines is None else new.baselines[0]
    centered = ages - (mean_age if new.baselines is None else baselines)
    from_maps = predictions - baselines
    slope = np.polyfit(centered[~is_patient], from_maps[~is_patient], 1)[0]
    groups = replace(
        design,
        target=1.0 * ~is_patient,
        n_classes=2,
        confounds=(Confound("age", ages),),
        harmonize="none",
    )
    settings = Settings(n_permutations=99, seed=seed)
    gaps = from_maps - slope * centered
    return estimate_gap_difference(gaps, groups, centered, ~is_patient, settings)


class CrossScenario(NamedTuple):
    """Four classes, of which the second and the fourth may be the same."""

    is_within_subject: bool = True
    train_effect: float = 0.0
    test_effect: float = 0.0
    is_same_pattern: bool = False
    shares_class: bool = False
    noise_correlation: float = 0.0


CROSS_SCENARIOS = {
    "same subjects, no signal": CrossScenario(),
    "same subjects, no signal, shared class": CrossScenario(shares_class=True),
    "same subjects, no signal, correlated noise": CrossScenario(noise_correlation=0.95),
    "same subjects, training signal only": CrossScenario(train_effect=4),
    "same subjects, test signal only": CrossScenario(test_effect=4),
    "same subjects, orthogonal signals": CrossScenario(train_effect=4, test_effect=4),
    "other subjects, no signal, shared class": CrossScenario(False, shares_class=True),
    "other subjects, training signal only": CrossScenario(False, train_effect=4),
    "other subjects, test signal only": CrossScenario(False, test_effect=4),
    "same subjects, one pattern": CrossScenario(True, 2, 2, True),
    "other subjects, one pattern": CrossScenario(False, 2, 2, True),
    "same subjects, one very strong pattern": CrossScenario(True, 20, 20, True),
}


def simulate_cross_decoding(seed, scenario, count=16, **options):
    """Return the plan of a cross-decoding with `count` samples a class, and its maps."""
    rng = np.random.default_rng([seed, 5])
    class_sets = [[0, 1], [2, 1 if scenario.shares_class else 3]]
    class_count = 3 if scenario.shares_class else 4
    target = np.repeat(np.arange(class_count), count)
    subjects = np.arange(len(target)) % (count if scenario.is_within_subject else len(target))
    maps = draw_noise(rng, len(target))
    correlation = scenario.noise_correlation
    maps[2 * count :] *= np.sqrt(1 - correlation**2)
    maps[2 * count :] += correlation * maps[: len(target) - 2 * count]
    maps += draw_noise(rng, len(target))[subjects]
    train_pattern, test_pattern = draw_pattern(rng), draw_pattern(rng)
    test_pattern -= (test_pattern @ train_pattern) * train_pattern
    if scenario.is_same_pattern:
        test_pattern = train_pattern
    maps[target == 0] += scenario.train_effect * train_pattern
    maps[target == 2] += scenario.test_effect * test_pattern
    table = pd.DataFrame({"participant_id": subjects, "row": range(len(target))})
    samples = Samples(table, 1.0 * target, tuple("ABCD"[:class_count]), {}, subjects, [], [], [])
    settings = Settings(**{"n_permutations": 39, "cv": "kfold:4", "seed": seed} | options)
    cross = plan_cross_decoding(samples, class_sets, settings)
    return cross, maps[cross.samples.table["row"]]


def score_simulated_transfer(seed, scenario, **options):
    """Return the AUC of the model of the first two classes on the others."""
    cross, maps = simulate_cross_decoding(seed, scenario, **options)
    study = make_study(cross.plan, maps)
    return predict_other_classes(study, *cross.plan.models, cross.class_names[1]).scores["auc"]


def compare_simulated_regions(seed, scenario):
    """Return the comparison of the two models' regions: 25 groups of 8 features."""
    cross, maps = simulate_cross_decoding(seed, scenario)
    columns = np.arange(len(SPECTRUM))
    with tempfile.TemporaryDirectory() as directory:
        store = FeatureStore.create(Path(directory) / "store", len(maps), columns)
        store.write_rows(0, maps.astype(np.float32))
        parcellation = Parcellation([columns // 8], [26], 1)
        feature = Feature(
            "x", len(columns), (KernelSource(store, 0.0, None),), parcellation, ("a",)
        )
        return fit_cross_decoding(cross, [feature], Executor()).agreements[0].pairs[0]


def load_real_studies(root):
    """Return ABIDE's connectomes and IXI's regional volumes, each with its participants' table."""
    abide = pd.read_csv(root / "abide/participants.tsv", sep="\t")
    abide = abide[~abide["participant_id"].isin(["sub-0050279", "sub-0050286"])]  # duplicates
    edges = []
    for name in abide["participant_id"]:
        path = next(root.glob(f"abide/{name}/func/*relmat.tsv"))
        matrix = pd.read_csv(path, sep="\t").select_dtypes("number").to_numpy()
        edges.append(np.arctanh(matrix[np.triu_indices(len(matrix), 1)]))
    ixi = pd.read_csv(root / "ixi/participants.tsv", sep="\t")
    volumes = []
    for name in ixi["participant_id"]:
        image = nib.load(next(root.glob(f"ixi/derivatives/dlmuse/{name}/anat/*dseg.nii.gz")))
        volumes.append(np.bincount(np.asarray(image.dataobj, int).ravel(), minlength=256)[1:])
    volumes = np.array(volumes, float)[:, np.std(volumes, axis=0) > 0]
    edges = np.array(edges)[:, np.isfinite(edges).all(axis=0)]
    return {"ABIDE": (edges, abide), "IXI": (volumes / volumes.std(axis=0), ixi)}


def report_real_data(trials):
    """Print the coverage at known and at new sites, and the effect of rescaling predictions."""
    studies = load_real_studies(Path(os.environ["BIDS_WRAPI_DATA"]))
    for name, (maps, table) in studies.items():
        ages = table["age"].to_numpy()
        sites = pd.factorize(table["site"])[0]
        for machine in ("gp", "rvm"):
            rows = []
            for seed in range(trials):
                is_new = np.random.default_rng(seed).permutation(len(ages)) % 3 == 0
                design = make_design(ages, sites=sites)
                options = {"machine": machine, "cv": "kfold:10"}
                uncertainty, new = train_and_apply(maps, design, is_new, **options)
                sd = uncertainty.prediction_sd.select_sd(design.site_names, sites[is_new])
                errors = new.predictions[0] - ages[is_new]
                held_out, means = np.array(list(uncertainty.held_out.values())).T
                gain = (
                    (held_out - means) @ (ages[~is_new] - means) / np.sum((held_out - means) ** 2)
                )
                rescaled = errors + (gain - 1) * (new.predictions[0] - ages[~is_new].mean())
                covered = np.mean(np.abs(errors) <= 1.96 * sd)
                rows.append((100 * covered, gain, np.mean(errors**2), np.mean(rescaled**2)))
            print(name, machine, "coverage, gain, MSE, rescaled MSE:", np.mean(rows, 0).round(2))
    maps, table = studies["ABIDE"]
    ages = table["age"].to_numpy()
    sites, names = pd.factorize(table["site"])
    for harmonize in ("none", "mean"):
        design = make_design(ages, sites=sites, harmonize=harmonize)
        fit = fit_maps(maps, design, cv="site")
        errors = np.abs(fit.held_out.predictions[0] - ages)
        own_sd = np.sqrt(fit.held_out.variances[0, 0])
        sds = {"gp's own": own_sd, "--cv site": widen_new_site_sd(fit, own_sd), "--apply": 0 * ages}
        for site in range(len(names)):
            uncertainty, _ = train_and_apply(maps, design, sites == site, cv="kfold:10")
            sds["--apply"][sites == site] = uncertainty.prediction_sd.new_site
        covered = pd.DataFrame({key: 100.0 * (errors <= 1.96 * sd) for key, sd in sds.items()})
        by_site = covered.groupby(names[sites]).mean()
        by_site.loc["all"] = covered.mean()
        print(f"Left-out ABIDE sites, --harmonize {harmonize}\n{by_site.round(1)}")


def report_real_gaps(trials):
    """Print the false-positive rate of the gap's test between random halves of ABIDE.

    Older subjects and those of one site are more likely to be in the half that is not trained on.
    """
    maps, table = load_real_studies(Path(os.environ["BIDS_WRAPI_DATA"]))["ABIDE"]
    maps = np.linalg.qr(maps.T, mode="r").T  # the same kernel, from fewer columns
    ages = table["age"].to_numpy()
    sites = pd.factorize(table["site"])[0]
    propensities = 0.25 + 0.3 * table["age"].rank(pct=True).to_numpy() + 0.2 * (sites == 0)
    for harmonize in ("none", "mean"):
        design = make_design(ages, sites=sites, harmonize=harmonize)
        p_values = []
        for seed in range(trials):
            is_patient = np.random.default_rng([seed, 6]).random(len(ages)) < propensities
            p_values.append(compare_with_training(maps, design, is_patient, "kfold:10", seed).p)
        print("--harmonize", harmonize, "p <= 0.05:", 100 * np.mean(np.array(p_values) <= 0.05))


def report_intervals(trials):
    for machine in ("gp", "ridge", "rvm", "mkl"):
        for count, cv in ((30, "loso"), (100, "kfold:10")):
            coverages = [
                np.mean([check_interval_coverage(s, machine, count, cv, e) for s in range(trials)])
                for e in EFFECTS.values()
            ]
            print(machine, count, cv, np.round(100 * np.array(coverages), 1))


def report_demo(trials):
    """Print the coverage and R² in the demo's study, with 100 new subjects at each site."""
    sites = tuple(replace(site, n_subjects=site.n_subjects + 100) for site in DEMO_STUDY.sites)
    anatomy = load_anatomy(6)
    rows = []
    for seed in range(trials):
        simulated = simulate(replace(DEMO_STUDY, sites=sites), anatomy, seed)
        ages = simulated.table["age"].to_numpy()
        codes = pd.factorize(simulated.table["site"])[0]
        is_new = simulated.table.groupby("site").cumcount(ascending=False).to_numpy() < 100
        design = make_design(ages, sites=codes)
        maps = simulated.maps.astype(float)
        uncertainty, new = train_and_apply(maps, design, is_new, machine="rvm", cv="kfold:5")
        sd = uncertainty.prediction_sd.select_sd(design.site_names, codes[is_new])
        errors = new.predictions[0] - ages[is_new]
        rows.append((np.mean(np.abs(errors) <= 1.96 * sd), 1 - np.mean(errors**2) / ages.var()))
    print("coverage, R²:", np.mean(rows, axis=0).round(3))


def report_sites(trials):
    for harmonize in ("none", "mean"):
        for site_count in (2, 3, 8):
            coverages = [
                np.mean(
                    [check_site_coverage(s, site_count, x, harmonize) for s in range(trials)], 0
                )
                for x in (0.3, 1.5)
            ]
            print(harmonize, site_count, "sites", np.round(100 * np.ravel(coverages), 1))


def report_probabilities(trials):
    for machine in ("svm", "gp", "rvm", "ridge", "lda", "mkl"):
        errors = []
        for effect in EFFECTS.values():
            parts = [predict_new_probabilities(seed, machine, effect) for seed in range(trials)]
            target, probabilities = (np.concatenate(p, axis=-1) for p in zip(*parts, strict=True))
            scores = compute_probability_scores(target[None], probabilities[None])
            errors.append(scores["calibration_error"].value)
        print(machine, "calibration error", np.round(errors, 3))


def report_gaps(trials):
    for name, scenario in GAP_SCENARIOS.items():
        results = [compare_simulated_gaps(seed, scenario) for seed in range(trials)]
        results = list(filter(None, results))  # a model without weights leaves nothing to test
        rates = [(r.p <= 0.05, r.interval.low <= 0 <= r.interval.high) for r in results]
        print(
            name,
            len(results),
            "p <= 0.05, interval holds 0:",
            np.round(100 * np.mean(rates, axis=0), 1),
        )


def report_cross_decoding(trials):
    for name, scenario in CROSS_SCENARIOS.items():
        scores = [score_simulated_transfer(seed, scenario) for seed in range(trials)]
        rates = np.mean(np.array([(s.p, s.test_permuted.p) for s in scores]) <= 0.05, axis=0)
        print(name, "p, p_test <= 0.05:", np.round(100 * rates, 1))


def report_regions(trials):
    for name, scenario in CROSS_SCENARIOS.items():
        if "no signal" in name or name.endswith("one pattern"):
            pairs = [compare_simulated_regions(seed, scenario) for seed in range(trials)]
            p_values = np.array([(pair.distance_z.p, pair.difference.p) for pair in pairs])
            rates = np.round(100 * np.mean(p_values <= 0.05, axis=0), 1)
            print(name, "p_similar_z, p_different <= 0.05:", rates)


REPORTS = {
    "intervals": report_intervals,
    "probabilities": report_probabilities,
    "demo": report_demo,
    "sites": report_sites,
    "gaps": report_gaps,
    "cross": report_cross_decoding,
    "regions": report_regions,
    "real": report_real_data,
    "real-gaps": report_real_gaps,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", choices=REPORTS)
    parser.add_argument("--trials", type=int, default=100)
    arguments = parser.parse_args()
    with Executor.limit_blas_threads():
        REPORTS[arguments.report](arguments.trials)
