import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from nilearn.maskers import NiftiLabelsMasker
from numpy.testing import assert_allclose

from bids_wrapi.preprocessing.bold import MOTION_COLUMNS, BoldRun
from bids_wrapi.preprocessing.connectivity.extraction import add_denoising, extract_region_series
from bids_wrapi.preprocessing.connectivity.series import compute_connectome
from bids_wrapi.spaces.atlas import Atlas
from bids_wrapi.spaces.surface import HEMISPHERES, SurfaceSpace
from bids_wrapi.spaces.volume import VolumeSpace

GRID = VolumeSpace((5, 4, 4), np.diag([4.0, 4, 4, 1]))
LABELS = (np.arange(GRID.size) % 5).astype(np.int32)
NAMES = dict(enumerate("abcd", 1))
VALUES = (100 + np.random.default_rng(0).normal(size=(90, GRID.size))).astype(np.float32)


def make_run(path, confounds=None, mask=None):
    return BoldRun(path, {"RepetitionTime": 2.0}, {}, confounds, mask, None)


def extract(run, space=GRID):
    return extract_region_series(run, Atlas("x", NAMES, LABELS, space, "", ""), "")


def test_add_denoising_gives_the_correlations_of_nilearns_masker(tmp_path):
    rng = np.random.default_rng(1)
    motion = pd.DataFrame(rng.normal(size=(90, 6)), columns=MOTION_COLUMNS)
    shared = motion["trans_x"].to_numpy() + np.linspace(0, 9, 90)
    image = GRID.to_image(VALUES + shared[:, None].astype(np.float32))
    nib.save(image, tmp_path / "bold.nii.gz")
    motion.to_csv(tmp_path / "confounds.tsv", sep="\t", index=False)
    run = make_run(tmp_path / "bold.nii.gz", tmp_path / "confounds.tsv")
    masker = NiftiLabelsMasker(GRID.to_image(LABELS), standardize=None)
    expected = clean_with_nilearn(masker.fit_transform(image).astype(float), motion)

    series, confounds = add_denoising(extract(run), run, (), 0)

    assert confounds == list(MOTION_COLUMNS)
    matrix = compute_connectome(series, run.path).matrix
    assert_allclose(matrix, np.corrcoef(expected.T), atol=1e-4)  # nilearn's means are float32


def clean_with_nilearn(signals, confounds):
    from nilearn.signal import clean

    options = {"t_r": 2.0, "high_pass": 0.008, "detrend": False, "standardize": None}
    return clean(signals, confounds=confounds, filter="cosine", **options)


def test_extract_region_series_omits_uncovered_voxels_regions_and_volumes(tmp_path):
    values = VALUES.copy()
    is_inside = ~np.isin(np.arange(GRID.size), np.flatnonzero(LABELS == 4)[:9])
    values[:, 1] = 0
    values[7, 2] = np.nan
    values[20] = np.nan
    nib.save(GRID.to_image(values), tmp_path / "bold.nii")
    nib.save(GRID.to_image(is_inside.astype(np.uint8)), tmp_path / "mask.nii")
    is_used = np.arange(GRID.size) > 2
    expected = np.column_stack([values[:, is_used & (k == LABELS)].mean(axis=1) for k in NAMES])
    expected[:, 3] = np.nan  # 7 of its 16 voxels are inside

    series = extract(make_run(tmp_path / "bold.nii", mask=tmp_path / "mask.nii"))

    assert_allclose(series.values, expected, rtol=1e-6)


@pytest.mark.parametrize("is_cifti", [True, False])
def test_extract_region_series_averages_vertices(tmp_path, is_cifti):
    if is_cifti:
        path = tmp_path / "bold.dtseries.nii"
        vertices = np.flatnonzero(LABELS[:40])  # without a medial wall
        axes = [cifti2.BrainModelAxis.from_surface(vertices, 40, x) for x in HEMISPHERES.values()]
        header = cifti2.SeriesAxis(0, 2, 90), axes[1] + axes[0]
        nib.save(cifti2.Cifti2Image(VALUES[:, [*vertices + 40, *vertices]], header), path)
    else:
        for side, part in zip("LR", np.hsplit(VALUES, 2), strict=True):
            path = tmp_path / f"hemi-{side}_bold.func.gii"
            nib.save(nib.GiftiImage(darrays=list(map(nib.gifti.GiftiDataArray, part))), path)
    expected = np.column_stack([VALUES[:, k == LABELS].mean(axis=1) for k in NAMES])

    series = extract(make_run(path), SurfaceSpace(False, dict.fromkeys(HEMISPHERES.values(), 40)))

    assert_allclose(series.values, expected, rtol=1e-6)
