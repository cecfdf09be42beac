import pytest

from bids_wrapi.model_selection.random_streams import RandomStream

# Published results depend on these draws, which are those of the released version.
FIRST_DRAWS = {
    "PERMUTATIONS": 1525960867,
    "FOLDS": 2933255231,
    "INNER_FOLDS": 1162930173,
    "BASELINES": 1780059402,
    "HALF_SAMPLES": 2365324430,
    "MIXED_SITE_SPLITS": 324262269,
    "SIGN_FLIPS": 3394810839,
    "SUBJECT_MEANS": 356695426,
}


@pytest.mark.parametrize("stream", RandomStream)
def test_make_generator_reproduces_released_draws(stream):
    assert stream.make_generator(0).integers(2**32) == FIRST_DRAWS[stream.name]
