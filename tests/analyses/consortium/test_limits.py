from dataclasses import replace

import numpy as np
import pytest

from bids_wrapi.analyses.consortium.limits import find_slope_sharing_error
from bids_wrapi.confounds.basis import Confound
from bids_wrapi.model_selection.design import Design

SUBJECTS = np.arange(20)
DESIGN = Design(SUBJECTS * 1.0, 0, SUBJECTS, SUBJECTS, 0 * SUBJECTS)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"groups": np.minimum(SUBJECTS, 18)}, "there are 19 unrelated subjects"),
        ({"target": 1.0 * (SUBJECTS < 9), "n_classes": 2}, "a class has 9"),
        ({"confounds": (Confound("age", SUBJECTS * 2.0),)}, "confounds determine the target"),
        ({"sites": SUBJECTS % 10}, "leave 9 degrees of freedom"),
        ({"target": 1.0 * (SUBJECTS == 0)}, "one subject has 95%"),
    ],
)
def test_find_slope_sharing_error_names_the_limit(changes, expected):
    assert expected in find_slope_sharing_error(replace(DESIGN, **changes))


def test_find_slope_sharing_error_accepts_the_minimum():
    classes = replace(DESIGN, target=1.0 * (SUBJECTS < 10), n_classes=2)

    assert find_slope_sharing_error(DESIGN) is None
    assert find_slope_sharing_error(classes) is None
