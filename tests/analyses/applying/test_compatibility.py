"""The encoding of new samples' confounds for a saved model."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bids_wrapi.analyses.applying.compatibility import encode_new_samples
from bids_wrapi.config import Settings
from bids_wrapi.confounds.basis import ConfoundBasis
from bids_wrapi.errors import DataError
from tests.analyses.applying.helpers import make_samples

AGE = ConfoundBasis("age", np.array([20.0, 40.0]), np.zeros(2))
SEX = ConfoundBasis("sex", np.array([0.0, 1.0]), np.zeros(2), ("F", "M"))


def encode_confound(term, values):
    saved = SimpleNamespace(sites=[], predictor=SimpleNamespace(confounds=[term], site=None))
    samples = make_samples(range(len(values)), **{term.name: values})
    new_samples, notes = encode_new_samples(samples, Settings(), saved)
    return new_samples.confounds[0], notes


def test_encode_new_samples_matches_categories_by_synonym():
    values, notes = encode_confound(SEX, ["M", "female", "male", "f"])

    assert_array_equal(values, [1, 0, 1, 0])
    assert notes == []


def test_encode_new_samples_reports_extrapolation_beyond_tenth_of_range():
    values, notes = encode_confound(AGE, [18.5, 41.5, 17.5, 119.0])

    assert_array_equal(values, [18.5, 41.5, 17.5, 119.0])
    assert len(notes) == 1
    assert notes[0].endswith("(20 to 40) for sub-2, sub-3.")


@pytest.mark.parametrize(
    ("term", "values", "message"),
    [(AGE, [30.0, 121.0], "age is 121 for sub-1,"), (SEX, ["F", "x"], "sex is x for sub-1,")],
)
def test_encode_new_samples_rejects_unknown_value(term, values, message):
    with pytest.raises(DataError, match=message):
        encode_confound(term, values)
