"""The rows of the real datasets, read without bids_wrapi."""

import nibabel as nib
import numpy as np
import pandas as pd


def load_pain(data):
    """Load the maps in the common mask, their classes (heat 0, warmth 1) and their subjects."""
    paths = sorted(data.glob("pain/sub-*/func/*_statmap.nii.gz"))
    maps = np.array([nib.load(path).get_fdata(dtype=np.float32).ravel() for path in paths])
    classes = np.array(["warmth" in path.name for path in paths], float)
    subjects = pd.factorize(np.array([path.parts[-3] for path in paths]))[0]
    return maps[:, (np.isfinite(maps) & (maps != 0)).all(axis=0)], classes, subjects


def load_abide_site(data, site):
    """Load one site's Fisher-transformed connectomes and ages."""
    table = pd.read_csv(data / "abide/participants.tsv", sep="\t")
    table = table[table["site"] == site]
    paths = [
        next(data.glob(f"abide/{subject}/func/*_relmat.tsv")) for subject in table["participant_id"]
    ]
    matrices = np.array([pd.read_csv(path, sep="\t", index_col=0) for path in paths])
    rows, columns = np.triu_indices(matrices.shape[1], 1)
    return np.arctanh(matrices[:, rows, columns]), table["age"].to_numpy()
