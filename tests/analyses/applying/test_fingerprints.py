"""The detection of training subjects among new samples."""

import pytest

from bids_wrapi.analyses.applying.fingerprints import find_training_samples
from bids_wrapi.derivatives.saved import SampleFingerprints
from tests.analyses.applying.helpers import make_samples

TRAINING = SampleFingerprints(["study"], ["a", "b"], ["a", "family"], [["map-a"], ["map-b"]])


@pytest.mark.parametrize(
    ("dataset", "third_map", "expected", "message"),
    [
        ("other", "new", [0, 0, 0, 0, 0], "same subject or family ids as sub-0, sub-1."),
        ("study", "new", [1, 1, 0, 0, 0], "not scored: sub-0, sub-1."),
        ("other", "map-b", [1, 1, 1, 1, 0], "not scored: sub-0, sub-1, sub-2, sub-3."),
    ],
)
def test_find_training_samples_matches_ids_only_in_overlapping_datasets(
    dataset, third_map, expected, message
):
    # sub-0 has a training subject's id and sub-1 a training family's; sub-3 is related to sub-2.
    maps = [["v"], ["w"], ["x", third_map], ["y"], ["z"]]
    new = SampleFingerprints([dataset], [*"acdef"], ["a", "family", "g", "g", "f"], maps)

    in_training, notes = find_training_samples(new, TRAINING, make_samples([0, 1, 2, 2, 3]))

    assert in_training.tolist() == expected
    assert len(notes) == 1
    assert message in notes[0]
