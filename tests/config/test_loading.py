"""Precedence, round trips and errors of option loading."""

import pytest

from bids_wrapi.config.loading import load_analyses, to_toml
from bids_wrapi.errors import UsageError


def test_load_analyses_applies_overrides_then_analysis_then_top_level(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mask.nii").touch()
    (tmp_path / "code/bids_wrapi.toml").write_text(
        'seed = 1\nn-permutations = 5\nmask = "mask.nii"\ncv = "loso"\n'
        '[[analysis]]\ntarget = "age"\nselect = "age=60..90"\nseed = 2\ncv = "site"\n'
        '[[analysis]]\ntarget = "sex"\nclasses = [1, 0]\n'
    )
    age, sex = load_analyses(tmp_path, None, {"cv": "kfold:3"})
    assert (age.name, age.seed, age.n_permutations, age.cv) == ("age_age-60to90", 2, 5, "kfold:3")
    assert (sex.name, sex.seed, sex.classes, sex.mask) == (
        "sex",
        1,
        ("1", "0"),
        tmp_path / "code/mask.nii",
    )


def test_to_toml_round_trips_and_replaces_default_config(tmp_path):
    options = {
        "target": 'a "b"',
        "feature": ["gm:x/{subject}.nii"],
        "select": ["s=a,b"],
        "atlas": ["AAL", "x.nii"],
    }
    (settings,) = load_analyses(tmp_path, None, options)
    (tmp_path / "saved.toml").write_text(to_toml(settings))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/bids_wrapi.toml").write_text('site = "site"')
    assert load_analyses(tmp_path, tmp_path / "saved.toml", {}) == [settings]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('traget = "age"', "Did you mean 'target'"),
        ("seed = [1, 2]", "takes one value"),
        ("n_permutations = -1", "an integer"),
        ("target = age", "not valid TOML"),
        ('name = "../x"', "letters, digits"),
        ('target = "a"\n[[analysis]]\n[[analysis]]\nseed = 1', "both named 'a'"),
    ],
)
def test_load_analyses_reports_invalid_config(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_analyses(tmp_path, tmp_path / "c.toml", {})
