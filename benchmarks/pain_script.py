"""The pain analysis as an expert would script it with nibabel, nilearn and scikit-learn."""

import json
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from joblib import Parallel, delayed
from nilearn.image import resample_to_img
from scipy import sparse
from scipy.stats import rankdata
from sklearn import config_context
from sklearn.svm import SVC

ATLAS = Path(__file__).parents[1] / "bids_wrapi/spaces/atlases/aal.nii.gz"


def load_map(path):
    """Load a flat map."""
    return nib.load(path).get_fdata(dtype=np.float32).ravel()


def fit_fold(kernel, labels, train, test):
    """Return the dual coefficients and the decision values for every permutation."""
    means = kernel[:, train].mean(axis=1)
    centered = kernel - means - means[:, None] + means[train].mean()
    centered /= centered.diagonal()[train].mean()
    inner, outer = centered[np.ix_(train, train)], centered[np.ix_(test, train)]
    duals, biases = np.zeros((len(labels), len(train))), np.zeros((len(labels), 1))
    with config_context(assume_finite=True, skip_parameter_validation=True):
        for dual, bias, values in zip(duals, biases, labels, strict=True):
            model = SVC(kernel="precomputed").fit(inner, values[train])
            dual[model.support_], bias[:] = model.dual_coef_[0], model.intercept_
    return duals, duals @ outer.T + biases


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).glob("sub-*/func/*_statmap.nii.gz"))
    maps = np.array(Parallel(-1, prefer="threads")(delayed(load_map)(path) for path in paths))
    in_mask = (np.isfinite(maps) & (maps != 0)).all(axis=0)
    maps = maps[:, in_mask]
    maps -= maps.mean(axis=0)
    kernel, rows = (maps @ maps.T).astype(float), np.arange(len(maps))

    swaps = np.random.default_rng(0).random((1001, len(maps) // 2)).repeat(2, axis=1) < 0.5
    labels = np.array(["heat" in path.name for path in paths]) ^ (
        swaps * np.sign(range(1001))[:, None]
    ).astype(bool)
    folds = [(np.delete(rows, test), test) for test in (*rows.reshape(-1, 2), rows[:0])]
    results = Parallel(-1)(delayed(fit_fold)(kernel, labels, *fold) for fold in folds)
    ranks, half = rankdata(np.hstack([values for _, values in results]), axis=1), len(maps) / 2
    auc = ((ranks * labels).sum(axis=1) - half * (half + 1) / 2) / half**2

    regions = resample_to_img(ATLAS, paths[0], "nearest", copy_header=True).get_fdata().ravel()
    members = sparse.csr_array(
        (np.ones(in_mask.sum(), "f4"), (regions[in_mask].astype(int), np.arange(in_mask.sum())))
    )
    sums = members @ np.abs(maps.T @ results[-1][0].T.astype("f4"))
    nw = sums / members.sum(axis=1)[:, None]
    percent = 100 * nw[:, 0] / nw[:, 0].sum()
    print(json.dumps({"auc": auc[0], "p": np.mean(auc >= auc[0]), "percent": percent.tolist()}))
