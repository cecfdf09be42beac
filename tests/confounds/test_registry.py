import numpy as np
import pytest

from bids_wrapi.confounds.registry import load_transformers, select_harmonizer
from bids_wrapi.errors import UsageError


@pytest.mark.parametrize("name", ["limma", "standardize", "confounds"])
def test_select_harmonizer_lists_choices(name):
    with pytest.raises(UsageError, match="Choose from none, mean, combat"):
        select_harmonizer(name)


@pytest.mark.parametrize("name", ["clip_low", "combat_mean"])
def test_load_transformers_rejects_unknown_or_incomplete_state(name):
    with pytest.raises(ValueError, match=name):
        load_transformers({"unit": np.ones(3), name: np.ones(3)})
