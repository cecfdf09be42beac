"""Small datasets that consist of participants.tsv and a table of measures."""

import numpy as np
import pandas as pd

from bids_wrapi.config.loading import load_analyses
from bids_wrapi.dataset.cohort import build_cohort
from bids_wrapi.dataset.samples import build_samples

SUBJECT_COUNT = 24
SUBJECT_IDS = [f"sub-{number:02d}" for number in range(1, SUBJECT_COUNT + 1)]
AGES = [50 + 11 * index % 31 for index in range(SUBJECT_COUNT)]


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False)


def simulate_measures(row_count=SUBJECT_COUNT, column_count=4, prefix="roi"):
    values = np.random.default_rng(0).normal(2.5, 0.1, (column_count, row_count)).round(3)
    return {f"{prefix}{index}": column for index, column in enumerate(values)}


def write_dataset(directory, measures=None, **variables):
    """`measures` and `variables` add or replace columns of ct.tsv and participants.tsv."""
    ids = {"participant_id": SUBJECT_IDS}
    write_table(directory / "participants.tsv", ids | {"age": AGES} | variables)
    write_table(directory / "ct.tsv", ids | simulate_measures() | (measures or {}))


def load_settings(directory, **options):
    return load_analyses(directory, None, {"target": "age", "feature": "ct:ct.tsv"} | options)[0]


def load_cohort(directory, **options):
    return build_cohort(directory, load_settings(directory, **options))


def load_samples(directory, **options):
    cohort = load_cohort(directory, **options)
    return build_samples(cohort, cohort.settings)


def get_measure_names(samples, feature="ct"):
    return list(samples.maps[feature][0][0].row.names)
