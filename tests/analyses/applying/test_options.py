"""The merging of the user's options with a saved model's."""

import pytest

from bids_wrapi.analyses.applying.options import merge_settings, validate_analysis_name
from bids_wrapi.config import Settings
from bids_wrapi.config.values import FeatureSpec
from bids_wrapi.errors import UsageError

SAVED = Settings(
    feature=(FeatureSpec("gm", "label=GM"),), target="age", site="site", smoothing=(8.0,)
)


@pytest.mark.parametrize("smoothing", [(), (8.0,), (0.0, 8.0)])
def test_merge_settings_uses_selected_fwhm(smoothing):
    settings, notes = merge_settings(Settings(smoothing=smoothing), SAVED)

    assert (settings.smoothing, settings.target, settings.site) == ((8.0,), "age", "site")
    assert notes == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smoothing": (0.0, 4.0)}, "--smoothing is 0.0, 4.0, but .* fitted with 8.0"),
        ({"target": "iq"}, "--target is iq, but .* fitted with age"),
        ({"feature": (FeatureSpec("a", "x"), FeatureSpec("b", "y"))}, "features gm, not a, b"),
    ],
)
def test_merge_settings_rejects_conflict(options, message):
    with pytest.raises(UsageError, match=message):
        merge_settings(Settings(**options), SAVED)


def test_merge_settings_renames_single_feature():
    settings, _ = merge_settings(Settings(feature=(FeatureSpec("new", "desc=x"),)), SAVED)

    assert settings.feature == (FeatureSpec("gm", "desc=x"),)


def test_merge_settings_resets_and_reports_fitting_options():
    settings, notes = merge_settings(Settings(cv="loso"), SAVED)

    assert settings.cv is None
    assert notes == ["With --apply, --cv has no effect."]


@pytest.mark.parametrize("model_path", ["age", "age/desc-all_model.json"])
def test_validate_analysis_name_rejects_only_model_directory(tmp_path, model_path):
    validate_analysis_name(tmp_path / "applied", tmp_path / model_path)
    with pytest.raises(UsageError, match="would replace"):
        validate_analysis_name(tmp_path / "age", tmp_path / model_path)
