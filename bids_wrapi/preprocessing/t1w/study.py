"""--template study: the cohort's template, built once and resumed after a kill."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bids_wrapi.derivatives.t1w import Record, T1wFiles
from bids_wrapi.derivatives.templates import get_template_path, write_tissue_template
from bids_wrapi.io.atomic import write_atomically
from bids_wrapi.io.naming import compute_fingerprint
from bids_wrapi.preprocessing.registration import mni
from bids_wrapi.preprocessing.registration.geodesic import ShootingTemplate
from bids_wrapi.preprocessing.registration.metric import Regularization
from bids_wrapi.preprocessing.registration.study_template import (
    ROUNDS,
    TemplateState,
    update_template,
)
from bids_wrapi.preprocessing.t1w.steps import load_subject
from bids_wrapi.runtime.executor import Executor

# More scans would change the mean little. A larger cohort gives an evenly spread subset.
MAX_SCAN_COUNT = 128


def build_study_template(
    scans: Sequence[T1wFiles], records: Sequence[Record], executor: Executor
) -> Path:
    """Build the template of some segmented scans, unless it exists, and return its path.

    Parameters
    ----------
    records
        The scans' results of `run_segmentation`.
    """
    by_content = {
        record["key"]: (scan, record) for scan, record in zip(scans, records, strict=True)
    }
    # Fingerprints order the scans at random, whatever their names, sites and classes.
    keys = sorted(by_content)[:MAX_SCAN_COUNT]
    ending = f"desc-cohort{compute_fingerprint(keys)}_morph"
    path = get_template_path(scans[0].output_dir, "study", ending)
    if path.is_file():
        return path

    def map_tasks(
        function: Callable[[Any], Any], tasks: Sequence[Any], label: str
    ) -> Iterator[Any]:
        return executor.map_checkpointed(function, tasks, ("template",), label)

    subjects = [
        partial(load_subject, scan, np.array(record["affine"]))
        for scan, record in map(by_content.__getitem__, keys)
    ]
    state = TemplateState(mni.load_mni_template().tissues, [None] * len(subjects))
    first_round = 0
    checkpoint = path.with_name(f".{ending}.npz")
    if checkpoint.is_file():
        with np.load(checkpoint) as saved:
            state = TemplateState(saved["tissues"], list(saved["velocities"]))
            first_round = int(saved["n_rounds"])
    for index in range(first_round, len(ROUNDS)):
        template = ShootingTemplate(state.tissues, mni.GRID, Regularization())
        label = f"Study template, round {index + 1} of {len(ROUNDS)}"
        state = update_template(
            template, state.velocities, subjects, ROUNDS[index], map_tasks, label
        )
        with write_atomically(checkpoint) as partial_path:
            velocities = np.array(state.velocities)
            np.savez(partial_path, tissues=state.tissues, velocities=velocities, n_rounds=index + 1)
    write_tissue_template(path, state.tissues, mni.GRID)
    checkpoint.unlink(missing_ok=True)
    return path
