import numpy as np
import pytest

from bids_wrapi.preprocessing.glm.design import SingularDesignError
from tests.fmri_helpers import build_block_design

TIMES = 2.0 * np.arange(80)


@pytest.mark.parametrize("repetition_time", [0.8, 2.5])
def test_build_run_design_gives_impulse_the_area_of_one_second(repetition_time):
    times = np.arange(0, 100, repetition_time)
    design = build_block_design({"a": [20]}, times, duration=0.0)

    assert design.matrix["a"].sum() * repetition_time == pytest.approx(1, rel=0.02)


def test_build_run_design_names_dependent_regressors():
    with pytest.raises(SingularDesignError, match="regressors a, b, both are"):
        build_block_design({"a": [10], "b": [60], "both": [10, 60], "c": [100]}, TIMES)
    response = build_block_design({"a": [10]}, TIMES).matrix["a"].to_numpy()
    with pytest.raises(SingularDesignError, match="regressors a, csf are"):
        build_block_design({"a": [10], "b": [60]}, TIMES, {"csf": 5 * response})


def test_build_run_design_requires_residual_degrees_of_freedom():
    with pytest.raises(SingularDesignError, match="degrees of freedom"):
        build_block_design({"a": [10]}, TIMES, dict(enumerate(np.eye(80)[8:])))


def test_build_run_design_has_no_map_of_unobserved_condition():
    onsets = {"a": [10], "censored": [60], "last": [157], "early": [-60]}
    design = build_block_design(onsets, TIMES, censored=range(30, 42))

    assert list(design.contrasts) == ["a"]
    assert len(design.notes) == 3


def test_build_run_design_notes_only_the_collinear_contrast():
    contrasts = ("sum:a + b", "difference:a - b")
    design = build_block_design({"a": [10, 80], "b": [10.5, 80.5]}, TIMES, contrast=contrasts)

    assert design.notes == ["Collinear regressors multiply the variance of difference by over 20"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 3), ({"high_pass": 0.02}, 6), ({"drift": "polynomial"}, 2), ({"drift": "none"}, 0)],
)
def test_build_run_design_has_requested_drifts(options, expected):
    matrix = build_block_design({"constant": [10]}, TIMES, **options).matrix

    assert matrix.filter(like="drift").shape[1] == expected
    assert matrix.columns[-1] == "constant_"
