"""The exclusion of subjects with duplicate maps."""

import pytest

from bids_wrapi.config.loading import load_analyses
from bids_wrapi.dataset.cohort import build_cohort
from bids_wrapi.errors import DataError
from bids_wrapi.workflows.samples import list_map_files, select_samples

DUPLICATES = {"sub-001": "sub-002", "sub-002": "sub-001"}


def load_cohort(bids_dir, **options):
    (settings,) = load_analyses(bids_dir, None, {"target": "age"} | options)
    return build_cohort(bids_dir, settings)


def test_select_samples_excludes_both_subjects_of_duplicate_pair(pristine_study):
    samples = select_samples(load_cohort(pristine_study), DUPLICATES)

    assert dict(samples.excluded) == {
        subject: f"has a map identical to that of {other}" for subject, other in DUPLICATES.items()
    }
    expected = [f"sub-{number:03d}" for number in range(3, 25)]
    assert [file.subject for file in list_map_files(samples)] == expected
    assert list_map_files(samples, skipped=list(samples.maps)) == []


def test_select_samples_rejects_cohort_of_only_duplicates(pristine_study):
    cohort = load_cohort(pristine_study, participant_label=["001", "002"])

    with pytest.raises(DataError, match="Every subject has a map identical"):
        select_samples(cohort, DUPLICATES)
