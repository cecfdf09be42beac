"""Sites, families, age and sex are found by their conventional names."""

import tomllib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bids_wrapi.config.loading import to_toml
from bids_wrapi.dataset.cohort import build_cohort
from bids_wrapi.errors import DataError, NothingSelectedError, UsageError
from tests.helpers import read_tsv
from tests.table_helpers import (
    AGES,
    get_measure_names,
    load_cohort,
    load_samples,
    load_settings,
    write_dataset,
    write_table,
)

SITES = ["A"] * 12 + ["B"] * 12
TWIN_IDS = [f"F{index // 2}" for index in range(24)]


@pytest.mark.parametrize("column", ["site", "SITE_ID", "Site Name", "centre", "ScannerID"])
@pytest.mark.parametrize("in_measures", [False, True])
def test_resolve_site_finds_conventional_names_in_any_table(tmp_path, column, in_measures):
    sites = {column: [1, 2, 3] * 8}
    write_dataset(tmp_path, **({"measures": sites} if in_measures else sites))
    settings = load_cohort(tmp_path).settings
    samples = load_samples(tmp_path)
    assert (settings.get_origin("site"), settings.subgroup_variable) == ("default", None)
    assert_array_equal(samples.encode_variable(settings.site), [0, 1, 2] * 8)
    assert column not in get_measure_names(samples)


@pytest.mark.parametrize(
    ("options", "expected_site", "expected_groups", "expected_toml"),
    [
        ({}, "site_id", None, None),
        ({"site": "None"}, None, None, "none"),
        ({"site": "site_id"}, "site_id", "site_id", "site_id"),
        ({"harmonize": "mean"}, "site_id", "site_id", "site_id"),
        ({"cv": "site"}, "site_id", "site_id", "site_id"),
        ({"compare": "site_id"}, "site_id", "site_id", None),
        ({"select": "site_id=A"}, None, None, None),
        ({"target": "site_id"}, None, None, None),
    ],
)
def test_resolve_site_follows_the_options(
    tmp_path, options, expected_site, expected_groups, expected_toml
):
    write_dataset(tmp_path, site_id=SITES)
    settings = load_cohort(tmp_path, **options).settings
    written = tomllib.loads(to_toml(settings))
    assert (settings.site, settings.subgroup_variable) == (expected_site, expected_groups)
    assert written.get("site") == expected_toml
    assert load_cohort(tmp_path, **written).settings == settings


def test_resolve_site_rejects_harmonization_without_a_site(tmp_path):
    write_dataset(tmp_path)
    with pytest.raises(UsageError, match="--site is none"):
        load_settings(tmp_path, harmonize="combat", site="none")
    with pytest.raises(DataError, match="Name it with --site"):
        load_cohort(tmp_path, cv="site")


def test_resolve_site_pools_subjects_without_a_default_site(tmp_path):
    write_dataset(tmp_path, site=["n/a", "-", "-9999", *["NA"] * 9, *["B"] * 12])
    assert_array_equal(np.bincount(load_samples(tmp_path).encode_variable("site")), [3, 12, 9])
    assert len(load_samples(tmp_path, site="site").table) == 21


def test_read_column_joins_conflicting_default_variables(tmp_path):
    write_dataset(tmp_path, site=SITES, score=AGES)
    sessions = {"session_id": ["ses-1", "ses-2"], "site": ["A", "B"], "age": [60, 62]}
    write_table(tmp_path / "sub-01/sub-01_sessions.tsv", sessions)
    samples = load_samples(tmp_path, target="score")
    assert list(samples.table["site"][:2]) == ["A+B", "A"]
    assert samples.demographics["age"][0] == 61


@pytest.mark.parametrize(
    ("scanners", "expected_name", "expected_count"),
    [
        (["GE", "Siemens"] * 12, "site+scanner", 4),
        (["a1", "a2"] * 6 + ["b1"] * 12, "scanner", 3),
        (["GE"] * 12 + ["Siemens"] * 12, "site", 2),
        (range(24), "site", 2),
    ],
)
def test_resolve_site_respects_all_columns(tmp_path, scanners, expected_name, expected_count):
    write_dataset(tmp_path, site=SITES, scanner=scanners)
    assert load_cohort(tmp_path).settings.site == expected_name
    for options in ({}, {"site": expected_name}):
        assert load_samples(tmp_path, **options).table[expected_name].nunique() == expected_count


def test_read_confounds_accepts_a_default_site(tmp_path):
    write_dataset(tmp_path, site=[1, 2, 3] * 8)
    assert set(load_samples(tmp_path, confounds="site").confounds["site"]) == {"1", "2", "3"}


def test_resolve_site_falls_back_if_an_optional_site_is_absent(tmp_path):
    write_dataset(tmp_path, center=SITES)
    cohort = build_cohort(tmp_path, load_settings(tmp_path, site="site"), optional={"site"})
    assert (cohort.settings.site, cohort.settings.get_origin("site")) == ("center", "default")


@pytest.mark.parametrize(
    ("columns", "expected_count"),
    [
        ({"FamilyID": TWIN_IDS}, 12),
        ({"FID": [index // 2 for index in range(24)]}, 12),
        *(({"fam_id": [code] * 16 + TWIN_IDS[16:]}, 20) for code in ("0", "NA", "-9999", "999")),
        ({"family": ["yes", "no"] * 12}, 24),
        ({"family": ["mother", "father", "both"] * 8}, 24),
        ({"FID": [1] * 24}, 24),
        ({"family_id": TWIN_IDS, "twin_id": [1, 2] * 12}, 12),
        ({"family_id": TWIN_IDS, "pair_id": ["", "p", "p", *[""] * 21]}, 11),
    ],
)
def test_resolve_family_groups_relatives_only(tmp_path, columns, expected_count):
    write_dataset(tmp_path, **columns)
    assert len(set(load_samples(tmp_path).groups)) == expected_count
    assert len(set(load_samples(tmp_path, family="none").groups)) == 24


def test_read_demographics_masks_invalid_values_without_exclusions(tmp_path):
    ages = ["-9999", "89+", "22-26", "030Y", "old", *AGES[5:]]
    sexes = ["NA", "male", *"FM" * 11]
    write_dataset(tmp_path, age=ages, gender=sexes, score=AGES)
    demographics = load_samples(tmp_path, target="score").demographics
    assert_array_equal(demographics["age"], [np.nan, 89, 24, 30, np.nan, *AGES[5:]])
    assert list(demographics["sex"].fillna("?")) == ["?", "M", *"FM" * 11]


def test_read_demographics_omits_the_target_and_confounds(tmp_path):
    write_dataset(tmp_path, age_at_scan=AGES, sex=[*"FM" * 12])
    assert list(load_samples(tmp_path).demographics) == ["sex"]
    assert load_samples(tmp_path, confounds="sex").demographics == {}


def test_build_samples_flags_reference_samples(tmp_path):
    write_dataset(tmp_path, group=["CN", "AD", "n/a"] * 8)
    assert load_samples(tmp_path).is_reference is None
    assert list(load_samples(tmp_path, reference="group=cn").is_reference) == [1, 0, 0] * 8
    samples = load_samples(tmp_path, target="group", reference="group=CN")
    assert list(samples.is_reference) == [1, 0] * 8
    with pytest.raises(NothingSelectedError, match="group=HC selects no sample"):
        load_samples(tmp_path, reference="group=HC")


@pytest.mark.parametrize(
    ("column", "option", "groups", "is_patient"),
    [
        ("site", "--site", np.arange(60) // 30, np.repeat([1, 0, 1, 0], [25, 5, 5, 25])),
        ("family_id", "--family", np.arange(60) // 3, np.arange(60) // 3 % 2),
    ],
)
def test_default_structure_is_not_reported_as_signal(
    tmp_path, out, run, column, option, groups, is_patient
):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 40)) + 2 * rng.normal(size=(60, 40))[groups]
    table = {"participant_id": range(60), column: groups + 1, "diagnosis": is_patient}
    write_table(tmp_path / "bids/ct.tsv", table | {f"roi{k}": values[:, k] for k in range(40)})

    def compute_p_value(*options):
        options += ("--feature", "ct:ct.tsv", "--target", "diagnosis", "--skip-bids-validation")
        log = run(tmp_path / "bids", *options, "--n-permutations", "99", "--localize", "none")
        metrics = read_tsv(out / "group/diagnosis/desc-all_metrics.tsv").set_index("metric")
        return metrics.loc["auc", "p"], log

    p_value, log = compute_p_value()
    assert p_value > 0.05
    assert f"{option} none" in log
    assert compute_p_value(option, "none")[0] == 0.01
