import pytest

from bids_wrapi.analyses.consortium.overlap import compute_overlap_sketch, estimate_shared_count
from bids_wrapi.derivatives.saved import SampleFingerprints


def make_sketch(people, dataset, contrast=""):
    """Every dataset numbers its subjects from 0, unless `contrast` is given."""
    ids = [str(person if contrast else index) for index, person in enumerate(people)]
    maps = [[f"map of {person}{contrast}"] for person in people]
    return compute_overlap_sketch(SampleFingerprints([dataset], ids, ids, maps), range(len(ids)))


@pytest.mark.parametrize("count", [0, 1, 12, 30, 50, 60])
def test_estimate_shared_count_from_identical_maps(count):
    sketches = make_sketch(range(60), "a"), make_sketch(range(60 - count, 120 - count), "b")

    # One shared subject is undetectable by design. The standard error is about 1.5 subjects.
    expected = pytest.approx(count, abs=5) if count > 1 else 0
    assert estimate_shared_count(*sketches, 120) == expected


def test_estimate_shared_count_from_ids_within_one_dataset():
    sketches = make_sketch(range(60), "a", "x"), make_sketch(range(30, 90), "a", "y")

    assert estimate_shared_count(*sketches, 120) == pytest.approx(30, abs=5)


def test_compute_overlap_sketch_is_stable_across_versions():
    assert make_sketch(range(10), "a")[::1024] == ["b598b3f4cb3135", "5de16d041c4039"]
