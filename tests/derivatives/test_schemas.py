"""The keys of the stored formats. A failure here means that a file format has changed."""

import pytest

from bids_wrapi.derivatives import schemas

EXPECTED_KEYS = {
    "ModelRecord": "settings classes features intercept mean_output in_maps in_target mean_target "
    "threshold confounds site training_sites new_site_gain class_means gap_line uncertainty "
    "training has_registrations_template preprocessing arrays_sha256",
    "PreprocessingRecord": "version regularization is_skull_stripped",
    "FeatureRecord": "entities layout mask_rule zero_is_gap n_components spread",
    "ConfoundRecord": "name knots categories means",
    "GapLineRecord": "intercept slope site_offsets",
    "UncertaintyRecord": "output_sd prediction_sd gap_sd held_out probability new_site_probability",
    "ErrorScaleRecord": "pooled by_site new_site",
    "ProbabilityRecord": "slope intercepts",
    "TrainingRecord": "dataset subjects families maps",
    "SummaryRecord": "model labels n_subjects scores analysis_fingerprint cohort_fingerprint "
    "permutations_fingerprint settings_fingerprint settings atlases regions",
    "ScoreRecord": "value chance p",
    "AtlasRecord": "fingerprint regions",
    "RegionScoresRecord": "feature atlas n_features nw",
    "ProvenanceRecord": "versions seed bids_dir excluded inputs",
    "ExclusionRecord": "participant_id reason",
    "InputRecord": "path sha256 volume",
}


@pytest.mark.parametrize("name", [name for name in vars(schemas) if name.endswith("Record")])
def test_schema_has_released_keys(name):
    assert " ".join(getattr(schemas, name).__struct_encode_fields__) == EXPECTED_KEYS[name]


def test_formats_have_released_names_and_versions():
    assert (schemas.MODEL_FORMAT.name, schemas.MODEL_FORMAT.version) == ("bids_wrapi model", 2)
    assert schemas.SUMMARY_FORMAT.name == "bids_wrapi summary"
    assert schemas.SUMMARY_FORMAT.version == 1
