from bids_wrapi.config.options import MACHINE_NAMES
from bids_wrapi.estimators import ESTIMATORS


def test_option_choices_list_every_registered_estimator():
    assert tuple(ESTIMATORS) == MACHINE_NAMES
