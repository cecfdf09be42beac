import pytest

from bids_wrapi.config import Settings
from bids_wrapi.config.values import parse_selection
from bids_wrapi.dataset.bold_files import find_task_files
from bids_wrapi.errors import NothingSelectedError, UsageError

BY_PREFERENCE = [
    "space-MNI152NLin6Asym_desc-preproc_bold.nii.gz",
    "space-MNI152NLin6Asym_desc-smoothAROMAnonaggr_bold.nii.gz",
    "space-fsLR_den-91k_bold.dtseries.nii",
    "hemi-L_space-fsaverage_bold.func.gii",
    "space-T1w_desc-preproc_bold.nii.gz",
    "desc-preproc_bold.nii.gz",
]


def find_endings(root, endings, *selections, task="a"):
    directory = root / "sub-01" / "func"
    directory.mkdir(parents=True, exist_ok=True)
    for ending in [*endings, "bold.nii.gz"]:
        (directory / f"sub-01_task-a_{ending}").touch()
    settings = Settings(select=tuple(map(parse_selection, selections)))
    files = find_task_files(root, settings, task, {})
    return [file.path.name.removeprefix("sub-01_task-a_") for file in files]


@pytest.mark.parametrize("start", range(len(BY_PREFERENCE)))
def test_find_task_files_prefers_standard_volumes(tmp_path, start):
    assert find_endings(tmp_path, BY_PREFERENCE[start:]) == [BY_PREFERENCE[start]]


def test_find_task_files_requires_choice_between_equal_spaces(tmp_path):
    endings = [*BY_PREFERENCE, "space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz"]
    with pytest.raises(UsageError, match="--select space=MNI152NLin6Asym"):
        find_endings(tmp_path, endings)
    assert find_endings(tmp_path, endings, "space=T1w", "age=1..9") == [BY_PREFERENCE[4]]


def test_find_task_files_rejects_raw_bold_and_unknown_task(tmp_path):
    with pytest.raises(NothingSelectedError, match="Run fMRIPrep first"):
        find_endings(tmp_path, [])
    with pytest.raises(NothingSelectedError, match="Choose from a"):
        find_endings(tmp_path, BY_PREFERENCE, task="b")
