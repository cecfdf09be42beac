"""Template spaces, template cohorts and tissue maps, as file names and directories declare them."""

from pathlib import Path

import numpy as np
import pytest

from bids_wrapi.config.loading import load_analyses
from bids_wrapi.dataset.cohort import build_cohort
from bids_wrapi.dataset.index import MapFile
from bids_wrapi.dataset.kinds import is_tissue
from bids_wrapi.errors import DataError, NothingSelectedError
from bids_wrapi.simulation.anatomy import SPACE_LABEL, load_anatomy
from bids_wrapi.spaces.atlas import load_atlas
from bids_wrapi.spaces.fit import resample_atlas
from bids_wrapi.spaces.templates import parse_template
from bids_wrapi.workflows.sources import create_feature_source
from tests.helpers import edit_map, get_map_path

LABELS = ("01", "02", "03", "04")
QUICK = ("--target", "age", "--localize", "none", "--n-permutations", "0", "--cv", "kfold:2")
NATIVE_PREFIXES = "p1 p1r p0 p0r c1 c2r rp1 rp1r rc1 sp1 s8p1r s8_p1 mp1 p1avg_ rp2avg_ c4 src1"
NORMALIZED_PREFIXES = "mwmwp1r mwp1r smwrc1 mwrc1 wrp1 s8mwp1 s8_mwp1 m0wp1 sm0wrp2 wp1avg_ rwc3"


@pytest.fixture
def root(tmp_path):
    """A dataset without maps, below a directory whose name must not count as a space."""
    directory = tmp_path / "space-T1w" / "bids"
    directory.mkdir(parents=True)
    rows = "".join(f"sub-{label}\t{int(label) + 5}\n" for label in LABELS)
    (directory / "participants.tsv").write_text("participant_id\tage\n" + rows)
    return directory


def create_files(root, pattern, cohorts="1122"):
    """Create each subject's empty file, and return the manifest's rows."""
    rows = []
    for label, cohort in zip(LABELS, cohorts, strict=True):
        relative_path = pattern.format(subject=label, cohort=cohort)
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).touch()
        rows.append(f"sub-{label}\t{relative_path}")
    return rows


def create_feature(root, pattern, selection, cohorts="1122"):
    """Create the files, and return the --feature that selects them in the given way."""
    rows = create_files(root, pattern, cohorts)
    (root / "maps.tsv").write_text("\n".join(["participant_id\tpath", *rows]))
    specs = {"entities": "extension=.nii", "manifest": "maps.tsv", "template": pattern}
    return f"x:{specs[selection]}"


def gather_maps(root, **options):
    (settings,) = load_analyses(root, None, {"target": "age"} | options)
    cohort = build_cohort(
        root, settings, create_feature_source(root, root / "out", settings).list_inputs()
    )
    return cohort.get_maps(cohort.features[0])


def rename_space(study, label):
    for path in study.glob("sub-*/anat/*"):
        path.rename(path.with_name(path.name.replace(SPACE_LABEL, label)))


SELECTIONS = pytest.mark.parametrize("selection", ["entities", "template", "manifest"])
COHORT_PATTERNS = pytest.mark.parametrize(
    "pattern",
    [
        "sub-{subject}_space-MNIPediatricAsym_cohort-{cohort}_res-2_probseg.nii",
        "sub-{subject}_space-MNIPediatricAsym+{cohort}_probseg.nii",
        "tpl-StudyKids/cohort-{cohort}/sub-{subject}_probseg.nii",
        "space-StudyKids+{cohort}/sub-{subject}/con_0001.nii",
        "cohort-{cohort}/sub-{subject}/sub-{subject}_space-MNIInfant_statmap.nii",
    ],
)


@SELECTIONS
@COHORT_PATTERNS
def test_build_cohort_rejects_mixed_template_cohorts(root, pattern, selection):
    with pytest.raises(DataError, match=r"(?s)differ in template cohort.*cohort=1.*cohort=2"):
        gather_maps(root, feature=[create_feature(root, pattern, selection)])


@COHORT_PATTERNS
def test_build_cohort_accepts_selection_of_one_template_cohort(root, pattern):
    feature = create_feature(root, pattern, "manifest")
    maps = gather_maps(root, feature=[feature], select=["age=8..9"])
    assert [file.template.cohort for file in maps] == ["2", "2"]


@SELECTIONS
@pytest.mark.parametrize(
    "pattern",
    [
        "cohort-{cohort}/sub-{subject}_space-MNI152NLin6Asym_statmap.nii",
        "space-MNI152NLin6Asym/cohort-{cohort}/sub-{subject}_statmap.nii",
        "cohort-{cohort}/sub-{subject}_space-MNIInfant_cohort-3_statmap.nii",
        "cohort-{cohort}/mwp1sub-{subject}_T1w.nii",
    ],
)
def test_build_cohort_pools_study_cohorts(root, pattern, selection):
    assert len(gather_maps(root, feature=[create_feature(root, pattern, selection)])) == 4


def test_build_cohort_rejects_mixed_cohorts_in_manifest_columns(root):
    rows = create_files(root, "{subject}.nii")
    lines = [f"{row}\tMNIInfant\t{index % 2 + 1}" for index, row in enumerate(rows)]
    (root / "maps.tsv").write_text("\n".join(["participant_id\tpath\tspace\tcohort", *lines]))
    with pytest.raises(DataError, match="differ in template cohort"):
        gather_maps(root, feature=["x:maps.tsv"])


def test_parse_template_equates_cohort_spellings():
    names = ("sub-1_space-X+2_T1w.nii", "sub-1_space-X_cohort-02_T1w.nii", "tpl-X_cohort-2.nii")
    assert {str(parse_template([name])) for name in names} == {"X+2"}


@pytest.mark.parametrize(
    "deformation",
    [
        "sub-{subject}_from-T1w_to-MNIPediatricAsym+{cohort}_mode-image_xfm.h5",
        "sub-{subject}_from-T1w_to-MNIPediatricAsym_cohort-{cohort}_mode-image_xfm.h5",
        "cohort-{cohort}/sub-{subject}_from-T1w_to-MNIPediatricAsym_mode-image_xfm.h5",
    ],
)
def test_morphometry_rejects_mixed_template_cohorts(root, deformation):
    create_files(root, deformation)
    for tissue in ("GM", "WM"):
        create_files(root, f"{deformation.partition('_from')[0]}_label-{tissue}_probseg.nii")

    with pytest.raises(DataError, match="differ in template cohort"):
        gather_maps(root, morphometry=["modulated"])
    assert len(gather_maps(root, morphometry=["modulated"], select=["age=6..7"])) == 2


@SELECTIONS
def test_find_features_sets_space_without_declaring_it(root, selection):
    pattern = "tpl-MNIInfant/sub-{subject}/con.nii"
    feature = create_feature(root, pattern, selection)
    (settings,) = load_analyses(root, None, {"target": "age", "feature": [feature]})

    (files,) = build_cohort(root, settings).features

    assert {file.variables["space"] for file in files.maps} == {"MNIInfant"}
    assert "space" not in files.declared


def test_manifest_pools_maps_that_name_no_space_with_those_that_do(root):
    feature = create_feature(
        root, "sub-{subject}{cohort}_statmap.nii", "manifest", ["", "_space-X"] * 2
    )
    assert [file.variables["space"] for file in gather_maps(root, feature=[feature])] == ["X"] * 4


def test_build_cohort_accepts_native_space_connectomes(root):
    create_files(root, "sub-{subject}_space-T1w_seg-x_relmat.tsv")
    assert len(gather_maps(root, feature=["x:suffix=relmat"])) == 4


@pytest.mark.parametrize("prefix", NATIVE_PREFIXES.split())
def test_build_cohort_rejects_unnormalized_prefixes(root, prefix):
    for selection in ("entities", "template", "manifest"):
        feature = create_feature(root, f"tpl-MNI/{prefix}sub-{{subject}}_T1w.nii", selection)
        with pytest.raises(DataError, match="not normalised"):
            gather_maps(root, feature=[feature])
    with pytest.raises(NothingSelectedError, match="no map in a standard space"):
        gather_maps(root)


@pytest.mark.parametrize(
    "pattern",
    ["p1{subject}.nii", "rp1r{subject}_affine.nii", "{subject}/c1T1.nii", "{subject}_struc_GM.nii"],
)
def test_build_cohort_rejects_unnormalized_maps_without_bids_names(root, pattern):
    with pytest.raises(DataError, match="not normalised"):
        gather_maps(root, feature=[create_feature(root, pattern, "template")])


@pytest.mark.parametrize(
    "pattern",
    [
        "p0{subject}.nii",
        "{subject}/c1_vs_c2.nii",
        "{subject}/c2minusc1.nii",
        "c1wsub-{subject}_T1w.nii",
        "p1sub-{subject}_space-MNI152NLin6Asym_T1w.nii",
        "mwp1sub-{subject}_space-ACPC_T1w.nii",
    ],
)
def test_build_cohort_accepts_names_that_resemble_native_maps(root, pattern):
    maps = gather_maps(root, feature=[create_feature(root, pattern, "template")])
    assert [file.variables.get("space") == "ACPC" for file in maps] == [False] * 4


@pytest.mark.parametrize(
    "pattern",
    [
        *(f"{prefix}sub-{{subject}}_T1w.nii" for prefix in NORMALIZED_PREFIXES.split()),
        "sub-{subject}_struc_GM_to_template_GM_mod.nii",
        "sub-{subject}_GM_mod.nii",
    ],
)
def test_normalized_tissue_maps_are_the_default_feature(root, pattern):
    create_files(root, pattern)
    create_files(root, "p1rsub-{subject}_T1w.nii")

    maps = gather_maps(root)

    assert [file.path.name for file in maps] == [pattern.format(subject=label) for label in LABELS]
    assert is_tissue(maps)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("A1/gm.nii.gz", True),
        ("maps/A1_GM_mni_s8.nii", True),
        ("maps/sub-A1_ses-pre_space-MNI_grey_matter.nii", True),
        ("A1/wm_prob.nii", True),
        ("vbm/sub-A1.nii.gz", True),
        ("A1/wm.nii.gz", False),
        ("gm/sub-A1_label-GM_cbf.nii.gz", False),
        ("vbm/con_0001.nii", False),
        ("maps/A1.nii", False),
        ("mri/wmsub-A1_T1w.nii", False),
        ("mri/wp0sub-A1_T1w.nii", False),
    ],
)
def test_is_tissue_reads_free_form_names(path, expected):
    assert is_tissue([MapFile("sub-A1", Path(path), {})]) == expected


def test_resample_atlas_rejects_another_template_cohort(tmp_path):
    anatomy = load_anatomy(10)
    path = tmp_path / "tpl-MNIInfant" / "cohort-2" / "parcels.nii"
    path.parent.mkdir(parents=True)
    anatomy.grid.to_image(anatomy.atlas.volume).to_filename(path)
    atlas = load_atlas(path)

    for space in ("MNIInfant+2", "MNIInfant"):
        placed = resample_atlas(atlas, anatomy.grid, anatomy.voxels, space, "the maps")
        assert np.array_equal(placed.volume, anatomy.atlas.volume)
    with pytest.raises(DataError, match=r"space MNIInfant\+2, and they are in MNIInfant\+1"):
        resample_atlas(atlas, anatomy.grid, anatomy.voxels, "MNIInfant+1", "the maps")


def test_path_template_checks_that_the_atlas_fits_the_space(study, run):
    rename_space(study, "MNIInfant")
    output = run(study, *QUICK, "--feature", "gm:sub-{subject}/anat/*probseg.nii.gz", code=65)
    assert "it is in the space MNI, and they are in MNIInfant" in output


def test_apply_rejects_another_template_cohort(study, out, run):
    rename_space(study, "Kids_cohort-1")
    run(study, *QUICK, "--feature", "gm:sub-{subject}/anat/*probseg.nii.gz")
    for path in study.glob("sub-*/anat/*"):
        path.rename(path.with_name(path.name.replace("cohort-1", "cohort-2")))

    output = run(study, "--apply", out / "group/age", code=65)

    assert "template_cohort 2, but the saved model was fitted on template_cohort 1" in output


def test_compare_rejects_maps_of_different_template_cohorts(pristine_study, tmp_path, compare):
    paths = [tmp_path / f"space-Kids_cohort-{cohort}_statmap.nii" for cohort in (1, 2)]
    for path in paths:
        edit_map(get_map_path(pristine_study, 1), np.sqrt, to=path)
    assert "Kids+2" in compare(*paths, code=65)[0]
