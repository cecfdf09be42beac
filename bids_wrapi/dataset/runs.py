"""The runs of a subject, which are the groups of a within-subject study."""

from collections.abc import Mapping

import pandas as pd

from bids_wrapi.array_types import Ints
from bids_wrapi.dataset.join import PARTICIPANT_ID
from bids_wrapi.errors import UsageError

# Maps of one subject that agree in all these variables come from one acquisition.
RUN_VARIABLES = ("session", "task", "acquisition", "direction", "run")


def list_run_columns(table: pd.DataFrame) -> list[str]:
    """List the columns of `table` that identify a run.

    Returns
    -------
    names
        Starting with participant_id.
    """
    return [PARTICIPANT_ID, *(name for name in RUN_VARIABLES if name in table)]


def encode_runs(table: pd.DataFrame) -> Ints:
    """Return a code for each row's run, from 0 in order of appearance.

    Parameters
    ----------
    table : shape (n_rows, n_variables)
        participant_id and the maps' variables, as text.
    """
    codes: Ints = table.groupby(list_run_columns(table), sort=False).ngroup().to_numpy()
    return codes


def validate_run_variables(table: pd.DataFrame, required: Mapping[str, str]) -> None:
    """Raise UsageError for a variable of the model that varies only between subjects.

    Parameters
    ----------
    table : shape (n_rows, n_variables)
        participant_id and the variables, as text.
    required
        The option that names each variable.
    """
    by_subject = table.groupby(PARTICIPANT_ID)
    for name, option in required.items():
        if option not in ("--select", "--family") and by_subject[name].nunique().max() < 2:
            raise UsageError(
                f"--cv run fits a model within each subject, but {name} ({option}) is constant "
                f"within subjects.\nDrop {option if option != '--target' else '--cv run'}, or "
                "name a variable that differs between a subject's maps."
            )
