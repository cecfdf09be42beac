"""Access to the output files of a finished analysis."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import pandas as pd

from bids_wrapi.api.images import PathLike
from bids_wrapi.derivatives.files import read_output_table
from bids_wrapi.errors import MissingInputError, UsageError, format_list
from bids_wrapi.io.naming import to_label

_ENTITIES_BY_KEYWORD = {"model": "desc", "class_": "class"}


@dataclass(frozen=True)
class Results:
    """The output files of one analysis.

    Methods select a file by the keywords `model`, `atlas`, `feature`, `class_`, `component` and
    `hemi`. `model` defaults to the pooled model. The others are required only if several files
    match.

    Attributes
    ----------
    folder
        The analysis directory, OUTPUT_DIR/group/<name>.
    """

    folder: Path

    @property
    def provenance(self) -> dict[str, Any]:
        """The content of provenance.json."""
        return json.loads((self.folder / "provenance.json").read_bytes())

    @property
    def models(self) -> list[str]:
        """The model labels, starting with the pooled model."""
        return list(self.provenance.get("models", []))

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / "report.html"

    def metrics(self, **entities: str) -> pd.DataFrame:
        """Read the cross-validated scores, one row per metric."""
        return self.table("metrics", **entities)

    def predictions(self, **entities: str) -> pd.DataFrame:
        """Read the held-out predictions, one row per sample."""
        return self.table("predictions", **entities)

    def regions(self, **entities: str) -> pd.DataFrame:
        """Read the regional scores and ranks, one row per region."""
        return self.table("regions", **entities)

    def comparisons(self, **entities: str) -> pd.DataFrame:
        """Read the ranking comparisons, one row per pair of models."""
        return self.table("comparisons", **entities)

    def table(self, suffix: str, **entities: str) -> pd.DataFrame:
        """Read a table by its BIDS suffix. `statmap` is the map of a connectome or a table."""
        pattern = rf"(.*_)?{re.escape(suffix)}\.tsv"
        return read_output_table(self._find_file(pattern, suffix, entities))

    def image(self, stat: str = "weight", **entities: str) -> Any:
        """Load the image of `stat`: `weight`, `pattern`, `t`, `logpfwe` or regional `z`."""
        pattern = r".*_statmap\.(nii\.gz|dscalar\.nii|shape\.gii)"
        return nib.load(self._find_file(pattern, f"{stat} image", entities | {"stat": stat}))

    def _find_file(self, pattern: str, description: str, entities: dict[str, str]) -> Path:
        """Return the file that matches `pattern` and `entities`; raise UsageError unless unique."""
        files = {
            path: dict(re.findall(r"([a-z]+)-([A-Za-z0-9]+)_", path.name.casefold()))
            for path in sorted(self.folder.iterdir())
            if re.fullmatch(pattern, path.name)
        }
        query = {
            _ENTITIES_BY_KEYWORD.get(keyword, keyword): to_label(str(value)).casefold()
            for keyword, value in entities.items()
        }
        if any(labels.get("desc") == "all" for labels in files.values()):
            query.setdefault("desc", "all")
        # With a single feature, file names omit the feature entity.
        features = list(self.provenance.get("features", []))
        implied = {"feature": features[0].casefold()} if len(features) == 1 else {}
        matches = [path for path in files if query.items() <= (implied | files[path]).items()]
        if len(matches) != 1:
            raise UsageError(
                f"{self.folder} has {len(matches) or 'no'} files of {description} for {entities}.\n"
                f"Choose among: {format_list(path.name for path in matches or files) or 'none'}."
            )
        return matches[0]


def read_analysis(folder: PathLike) -> Results:
    """Return the `Results` of a finished analysis; raise MissingInputError if there is none.

    Parameters
    ----------
    folder
        The analysis directory, OUTPUT_DIR/group/<name>.
    """
    path = Path(folder).absolute()
    if not (path / "provenance.json").is_file():
        candidates = format_list(file.parent for file in path.glob("group/[!.]*/provenance.json"))
        raise MissingInputError(
            f"{path} has no finished analysis.\nGive {candidates or 'OUTPUT_DIR/group/<name>'}."
        )
    return Results(path)
