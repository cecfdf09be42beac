"""One table of the pooled models' scores, for all analyses of a config file."""

import filecmp
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bids_wrapi.derivatives.files import write_table
from bids_wrapi.derivatives.root import archive_previous_results
from bids_wrapi.io.atomic import create_scratch_directory, translate_write_errors
from bids_wrapi.io.naming import to_label
from bids_wrapi.model_selection.cross_decoding import DirectionScore
from bids_wrapi.stats.pvalues import PermutationTest, compute_family_wise_p

log = logging.getLogger(__name__)

COLUMNS = {
    "analysis": "The analysis's folder.",
    "predicts": "The target.",
    "features": "The features, one kernel each.",
    "machine": "The kernel machine.",
    "p_fwe": "p, corrected across the analyses by the maximum statistic.",
}


class OverviewEntry(NamedTuple):
    """One analysis's row of the overview table. It holds no maps, so they can be freed.

    Attributes
    ----------
    cells
        The first cells of its row, by column name.
    scores
        The primary score is first.
    region_z
        With --cv run, by feature, the z scores (n_fits, n_regions) of the first atlas by name.
    cross_scores
        With --test-classes, the primary score of each direction.
    """

    cells: dict[str, object]
    scores: dict[str, PermutationTest]
    region_z: dict[str, pd.DataFrame] | None = None
    cross_scores: tuple[DirectionScore, ...] = ()


def write_overview(entries: Sequence[OverviewEntry], output_dir: Path, config_name: str) -> Path:
    """Write the table of all analyses' scores; archive a different table of the same name.

    Returns
    -------
    path
        The TSV file.
    """
    descriptions = dict(COLUMNS)
    for name in {name for entry in entries for name in entry.scores}:
        descriptions[name] = f"The pooled model's {name}."
        descriptions[f"p_fwe_{name}"] = f"The p-value of {name}, corrected across the analyses."
    path = output_dir / "group" / f"config-{to_label(config_name) or 'x'}_analyses.tsv"
    with translate_write_errors(path), create_scratch_directory(path.parent) as directory:
        new_path = directory / path.name
        write_table(new_path, _build_table(entries), descriptions)
        if path.exists() and not filecmp.cmp(path, new_path, shallow=False):
            archived = archive_previous_results(path, output_dir)
            log.warning("The earlier %s is now %s.", path.name, archived)
        for suffix in (".json", ".tsv"):
            new_path.with_suffix(suffix).replace(path.with_suffix(suffix))
    return path


def _build_table(entries: Sequence[OverviewEntry]) -> pd.DataFrame:
    """Return a row of scores per analysis, with p-values corrected across the analyses.

    The primary scores are one family of tests, and each other score is another.
    """
    rows = []
    primary_scores = []
    for entry in entries:
        name, score = next(iter(entry.scores.items()))
        cells = {"metric": name, "value": score.value, "chance": score.chance, "p": score.p}
        rows.append(entry.cells | cells)
        primary_scores.append(score)
    table = pd.DataFrame(rows).assign(p_fwe=compute_family_wise_p(primary_scores))
    for name in dict.fromkeys(name for entry in entries for name in list(entry.scores)[1:]):
        indices = [index for index, entry in enumerate(entries) if name in entry.scores]
        scores = [entries[index].scores[name] for index in indices]
        table[name] = pd.Series([score.value for score in scores], indices)
        table[f"p_fwe_{name}"] = pd.Series(compute_family_wise_p(scores), indices)
    return table
