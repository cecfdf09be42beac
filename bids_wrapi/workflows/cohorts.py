"""The source of an analysis's maps and its cohort: from the dataset, or from a larger cohort."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bids_wrapi.config import Settings
from bids_wrapi.dataset.cohort import Cohort, build_cohort
from bids_wrapi.preprocessing.sources import FeatureSource
from bids_wrapi.runtime.cluster import Cluster
from bids_wrapi.workflows.sources import create_feature_source


class CohortLoader(NamedTuple):
    """Provides the inputs of one analysis.

    Attributes
    ----------
    source
    load_cohort
        Returns a new cohort for the given settings, from which the caller may exclude rows.
    """

    source: FeatureSource
    load_cohort: Callable[[Settings], Cohort]


def create_cohort_loader(
    bids_dir: Path, output_dir: Path, settings: Settings, cluster: Cluster | None
) -> CohortLoader:
    """Create a loader that indexes the dataset for each cohort.

    Parameters
    ----------
    cluster
        As in `create_feature_source`.
    """
    source = create_feature_source(bids_dir, output_dir, settings, cluster)
    return CohortLoader(source, lambda given: build_cohort(bids_dir, given, source.list_inputs()))
