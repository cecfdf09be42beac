"""In-memory samples for the tests of --apply."""

import numpy as np
import pandas as pd

from bids_wrapi.dataset.samples import Samples


def make_samples(groups, **confounds):
    """Create one sample for each of `groups`; row 2 is that of sub-2."""
    table = pd.DataFrame({"participant_id": [f"sub-{row}" for row in range(len(groups))]})
    confounds = {name: pd.Series(values) for name, values in confounds.items()}
    return Samples(table, np.zeros(len(groups)), (), {}, np.array(groups), [], [], [], confounds)
