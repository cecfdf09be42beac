"""From trees of empty files to the samples table."""

import json

import pytest

from bids_wrapi.config.loading import load_analyses
from bids_wrapi.dataset.cohort import ComputedInputs, build_cohort
from bids_wrapi.dataset.index import index_maps
from bids_wrapi.dataset.samples import build_samples
from bids_wrapi.errors import DataError, NothingSelectedError, UsageError

PARTICIPANTS = "participant_id\tage\tgroup\nsub-01\t61\tA\nsub-02\t72\tB\nsub-03\t83\tC\n"
GM = "sub-{s}/anat/sub-{s}_space-MNI_label-GM_probseg.nii.gz"
CONTRASTS = [
    f"sub-{{s}}/sub-{{s}}_run-{run}_contrast-{c}_statmap.nii" for run in "12" for c in "xyz"
]


@pytest.fixture
def root(tmp_path):
    directory = tmp_path / "sub-pilot"  # a parent folder must not rename anyone
    directory.mkdir()
    (directory / "participants.tsv").write_text(PARTICIPANTS)
    return directory


def create_files(root, *patterns, subjects=("01", "02", "03")):
    for path in (root / pattern.format(s=s) for pattern in patterns for s in subjects):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def load_samples(root, **options):
    (settings,) = load_analyses(root, None, {"target": "age"} | options)
    cohort = build_cohort(root, settings)
    return build_samples(cohort, cohort.settings)


def get_file_names(samples, feature, row=0):
    return [file.path.name for file in samples.maps[feature][row]]


@pytest.mark.parametrize(
    ("path", "subject", "expected"),
    [
        ("sub-A_1/anat/sub-A_1_space-X_res-2_probseg.nii", "A_1", {"space": "X", "res": "2"}),
        ("mri/s6mwp1sub-A-2_T1w.nii", "A-2", {"prefix": "s6mwp1", "suffix": "T1w"}),
        ("sub-1/ses-a/con_0001.img", "1", {"session": "a", "extension": ".img"}),
        (
            "node-run/sub-1/sub-1_run-01_contrast-a-b_statmap.nii",
            "1",
            {"node": "run", "contrast": "a-b", "run": "01"},
        ),
        (
            "derivatives/q/derivatives/q-X/sub-1/dwi/sub-1_acq-b_param-fa_dwimap.nii.gz",
            "1",
            {"pipeline": "q-X", "acquisition": "b", "datatype": "dwi"},
        ),
    ],
)
def test_index_maps_parses_entities(root, path, subject, expected):
    create_files(root, path, subjects=[""])
    (file,) = index_maps([root])
    assert file.subject == subject
    assert expected.items() <= file.variables.items()


@pytest.mark.parametrize("feature", [[], ["gm:suffix=probseg,label=GM"]])
def test_find_features_skips_native_maps_and_masks(root, feature):
    create_files(
        root / "derivatives/fmriprep",
        GM,
        GM.replace("_space-MNI", ""),
        GM.replace("label-GM_probseg", "mask"),
    )
    assert get_file_names(load_samples(root, feature=feature), "gm") == [
        "sub-01_space-MNI_label-GM_probseg.nii.gz"
    ]


def test_find_features_suggests_valid_options(root):
    create_files(root, GM, GM.replace("GM", "WM"), GM.replace("label", "desc-smooth_label"))
    with pytest.raises(UsageError) as error:
        load_samples(root)
    options = [line.split()[1] for line in str(error.value).splitlines() if "--feature" in line]
    chosen = {
        get_file_names(load_samples(root, feature=[option]), option[:2])[0] for option in options
    }
    assert len(options) == len(chosen) == 3


def test_find_features_makes_template_fields_variables(root):
    create_files(
        root, "spm [1]/{s}/hot_{s}.nii", "spm [1]/{s}/cold_{s}.nii", "spm [1]/{s}/hot_99.nii"
    )
    samples = load_samples(
        root, feature=["c:spm [1]/{subject}/{heat}_{subject}.nii"], target="heat"
    )
    assert samples.classes == ("cold", "hot")
    assert [get_file_names(samples, "c", row) for row in (0, 1)] == [
        ["cold_01.nii"],
        ["hot_01.nii"],
    ]


def test_list_manifest_maps_resolves_relative_paths_and_ids(root):
    (root / "lists").mkdir()
    (root / "lists/maps.csv").write_text(
        "participant_id,path,score\n1,a.nii,5\nSUB-02,b.nii,6\n3,c.nii,7\n4,,8\n"
    )
    samples = load_samples(root, feature=["m:lists/maps.csv"], target="score")
    assert list(samples.table["participant_id"]) == ["sub-01", "sub-02", "sub-03"]
    assert samples.maps["m"][0][0].path == root / "lists/a.nii"
    assert list(samples.target) == [5, 6, 7]
    assert samples.excluded == [("sub-4", "no map of m")]


def test_build_samples_averages_or_separates_pooled_classes(root):
    create_files(root, *CONTRASTS)
    options = {"feature": ["c:suffix=statmap"], "target": "contrast", "classes": ["Z", "x,y"]}
    averaged, separate = (
        load_samples(root, **options),
        load_samples(root, **options, repeats="samples"),
    )
    assert averaged.classes == ("z", "x+y")
    assert [len(maps) for maps in averaged.maps["c"]] == [4, 2] * 3
    assert list(averaged.target) == [1, 0] * 3
    assert list(averaged.table["contrast"]) == ["", "z"] * 3
    assert list(separate.target) == [1, 1, 0] * 6


def test_join_features_uses_shared_entities(root):
    create_files(root, GM, *CONTRASTS)
    create_files(
        root,
        "sub-{s}/sub-{s}_run-1_reho.nii",
        "sub-{s}/sub-{s}_run-2_reho.nii",
        subjects=["01", "02"],
    )
    create_files(root, "sub-{s}/sub-{s}_run-1_reho.nii", subjects=["03"])
    features = ["gm:suffix=probseg", "c:suffix=statmap,contrast=x", "r:suffix=reho"]
    samples = load_samples(root, feature=features, repeats="samples")
    assert list(samples.table["run"]) == ["1", "2", "1", "2", "1"]
    assert get_file_names(samples, "r", 1) == ["sub-01_run-2_reho.nii"]
    assert get_file_names(samples, "gm", 1) == get_file_names(samples, "gm", 0)
    assert samples.excluded == [
        ("sub-03", "sub-03_run-2_contrast-x_statmap.nii has no match in every other feature")
    ]


def test_variable_tables_follow_the_precedence(root):
    create_files(root, *(f"sub-{{s}}/ses-{n}/sub-{{s}}_ses-{n}_statmap.nii" for n in "12"))
    (root / "sub-01/sub-01_sessions.tsv").write_text("session_id\tage\nses-1\t61\nses-2\t63\n")
    (root / "sub-02/sub-02_sessions.tsv").write_text("session_id\tage\nses-1\t72\nses-2\t74\n")
    (root / "phenotype").mkdir()
    (root / "phenotype/tests.tsv").write_text(
        "participant_id\tmmse\nsub-01\t20\nsub-02\t25\nsub-03\t30\n"
    )
    (root / "extra.csv").write_text("participant_id;Age\n2;99,5\n")
    assert list(load_samples(root).target) == [61, 63, 72, 74, 83]
    assert list(load_samples(root, participants=root / "extra.csv").target) == [61, 63, 99.5, 83]
    assert list(load_samples(root, target="MMSE").target) == [20, 25, 30]


def test_get_value_rejects_conflicts_only_in_used_variables(root):
    create_files(root, GM)
    (root / "participants.tsv").write_text(PARTICIPANTS + "sub-01\t61\tB\n")
    assert list(load_samples(root).target) == [61, 72, 83]
    with pytest.raises(DataError, match="sub-01 has more than one value of group"):
        load_samples(root, target="group")


@pytest.mark.parametrize(
    "options",
    [{"select": ["age=..72"]}, {"select": ["group=a,B"]}, {"participant_label": ["1", "sub-02"]}],
)
def test_build_cohort_omits_unselected_subjects_from_exclusions(root, options):
    create_files(root, GM, subjects=["01", "02"])
    samples = load_samples(root, **options)
    assert samples.classes == ("72", "61")  # two numbers are two classes, the larger positive
    assert samples.excluded == []


def test_find_features_applies_filters_and_derivatives(root, tmp_path):
    create_files(root / "derivatives/old", *CONTRASTS)
    create_files(tmp_path / "new", *CONTRASTS)
    (root / "filter.json").write_text(
        json.dumps({"c": {"run": 2, "contrast": ["x", "y"], "desc": None}})
    )
    samples = load_samples(
        root,
        feature=["c:suffix=statmap"],
        bids_filter_file="filter.json",
        derivatives=[f"new={tmp_path / 'new'}"],
    )
    assert [file.path for file in samples.maps["c"][0]] == [
        tmp_path / f"new/sub-01/sub-01_run-2_contrast-{c}_statmap.nii" for c in "xy"
    ]
    with pytest.raises(UsageError, match="filters 'c', but no feature has that name"):
        load_samples(root, feature=["d:suffix=statmap"], bids_filter_file="filter.json")


def test_build_samples_gives_unrelated_subjects_separate_groups(root):
    create_files(root, GM, subjects=["01", "02", "03", "04"])
    (root / "participants.tsv").write_text(
        "participant_id\tage\tfam\n1\t5\tn/a\n2\t6\tf\n3\t7\tF\n4\t8\tn/a\n"
    )
    assert list(load_samples(root, family="fam").groups) == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("sub-{s}/sub-{s}_run-1_contrast-x_stat-t_statmap.nii", r"differ in stat\. Add ,stat="),
        ("sub-{s}/sub-{s}_run-1_contrast-x_statmap.nii.gz", "differ in extension"),
        ("derivatives/b/sub-{s}/sub-{s}_run-1_contrast-x_statmap.nii", "differ in pipeline"),
        ("sub-{s}/sub-{s}_contrast-x_statmap.nii", "differ in run"),
    ],
)
def test_validate_unique_maps_rejects_duplicates(root, extra, message):
    create_files(root, *CONTRASTS)
    create_files(root, extra, subjects=["02"])
    with pytest.raises(DataError, match=f"(?s)sub-02 has two candidate maps.*{message}"):
        load_samples(root, feature=["c:suffix=statmap"])


def test_validate_unique_maps_rejects_mixed_or_native_spaces(root):
    create_files(root, GM, subjects=["01", "02"])
    create_files(root, GM.replace("MNI", "Other"), subjects=["03"])
    create_files(root, GM.replace("MNI", "T1w"))
    with pytest.raises(DataError, match="differ in space"):
        load_samples(root, feature=["gm:suffix=probseg"])
    with pytest.raises(DataError, match="own space"):
        load_samples(root, feature=["gm:suffix=probseg,space=T1w"])


def test_read_target_rejects_text_among_numbers(root):
    create_files(root, GM)
    (root / "participants.tsv").write_text(PARTICIPANTS.replace("83", "old"))
    with pytest.raises(DataError, match=r"sub-03 \('old'\)"):
        load_samples(root)


def test_read_target_reports_subjects_in_no_class(root):
    create_files(root, GM)
    samples = load_samples(root, target="group", classes=["B", "A"])
    assert list(samples.target) == [1, 0]
    assert samples.excluded == [("sub-03", "group is C, which is not in --classes")]


def test_select_participants_rejects_unknown_labels(root):
    create_files(root, GM)
    with pytest.raises(NothingSelectedError, match="sub-09"):
        load_samples(root, participant_label=["01", "09"])


def test_resolve_id_rejects_ids_with_sessions(root):
    create_files(root, "flat/mwp1sub-{s}_ses-1_T1w.nii", "flat/mwp1sub-{s}_ses-2_T1w.nii")
    with pytest.raises(DataError, match="one person would count as several"):
        load_samples(root, feature=["gm:flat/mwp1sub-{subject}_T1w.nii"])
    create_files(root, "sub-{s}_ses-1/a_statmap.nii", "sub-{s}_ses-2/a_statmap.nii")
    samples = load_samples(root, feature=["c:suffix=statmap"], repeats="samples")
    assert list(samples.groups) == [0, 0, 1, 1, 2, 2]


def test_join_features_normalizes_session_labels(root):
    create_files(
        root,
        "sub-{s}/ses-01/sub-{s}_ses-01_statmap.nii",
        "sub-{s}/ses-02/sub-{s}_ses-02_statmap.nii",
    )

    def load_with_sessions(*sessions):
        rows = [
            f"{subject},{session},{subject}{session}.nii"
            for subject in "123"
            for session in sessions
        ]
        (root / "fa.csv").write_text("\n".join(["participant_id,session,path", *rows]))
        return load_samples(root, feature=["c:suffix=statmap", "fa:fa.csv"], repeats="samples")

    samples = load_with_sessions("1", "ses-2")
    assert len(samples.table) == 6
    assert get_file_names(samples, "c", 1) + get_file_names(samples, "fa", 1) == [
        "sub-01_ses-02_statmap.nii",
        "1ses-2.nii",
    ]
    with pytest.raises(DataError, match="cannot be paired by session"):
        load_with_sessions("pre", "post")


def test_build_cohort_requires_the_same_contrasts(root):
    create_files(root, "sub-{s}/sub-{s}_contrast-faces_statmap.nii", subjects=["01", "02"])
    create_files(root, "sub-{s}/sub-{s}_contrast-houses_statmap.nii", subjects=["03"])
    with pytest.raises(DataError, match="differ in contrast from one subject to another"):
        load_samples(root)
    assert len(load_samples(root, feature=["c:contrast=faces|houses"]).table) == 3
    create_files(root, "sub-{s}/sub-{s}_contrast-houses_statmap.nii")
    assert load_samples(root).excluded == [
        ("sub-03", "no map of statmap for every contrast (faces, houses)")
    ]


def test_build_cohort_reports_subjects_without_the_selected_session(root):
    create_files(root, "sub-{s}/ses-1/sub-{s}_ses-1_statmap.nii")
    create_files(root, "sub-{s}/ses-2/sub-{s}_ses-2_statmap.nii", subjects=["01", "02"])
    assert load_samples(root, select=["session=ses-2"]).excluded == [
        ("sub-03", "no map with session=ses-2")
    ]


def test_filter_subjects_tolerates_several_session_values(root):
    create_files(root, GM, subjects=["01", "02"])
    (root / "sub-03").mkdir()
    (root / "sub-03/sub-03_sessions.tsv").write_text("session_id\tage\nses-1\t61\nses-2\t63\n")
    assert load_samples(root, select=["age=50..80"]).excluded == [("sub-03", "no map of gm")]
    assert load_samples(root, select=["participant_id=sub-01,sub-02"]).excluded == []


def test_read_column_keeps_missing_manifest_values(root):
    (root / "maps.csv").write_text("participant_id,path,age\n1,a.nii,5\n2,b.nii,6\n3,c.nii,n/a\n")
    assert load_samples(root, feature=["m:maps.csv"]).excluded == [("sub-03", "no value of age")]


def test_read_column_prefers_a_column_to_a_constant_entity(root):
    create_files(root, GM)
    (root / "participants.tsv").write_text(PARTICIPANTS.replace("group", "label"))
    assert load_samples(root, target="label").classes == ("A", "B", "C")


def test_read_target_rejects_missing_value_codes(root):
    create_files(root, GM)
    (root / "participants.tsv").write_text(PARTICIPANTS.replace("83", "-9999"))
    with pytest.raises(DataError, match="age is -9999 for sub-03"):
        load_samples(root)


def test_variable_tables_read_ses_as_a_variable(root):
    create_files(root, GM.replace("/anat", "/ses-1/anat"))
    (root / "participants.tsv").write_text(
        "participant_id\tage\tSES\n1\t61\t1\n2\t72\t2\n3\t83\t7\n"
    )
    assert list(load_samples(root).target) == [61, 72, 83]
    assert list(load_samples(root, target="SES").target) == [1, 2, 7]


@pytest.mark.parametrize(("yes", "no"), [("TRUE", "FALSE"), ("yes", "No"), ("1", "0")])
def test_read_target_makes_true_the_positive_class(root, yes, no):
    create_files(root, GM)
    (root / "participants.tsv").write_text(f"participant_id\till\n1\t{no}\n2\t{yes}\n3\t{no}\n")
    assert load_samples(root, target="ill").classes == (yes, no)


def test_list_measure_rows_skips_summary_rows(root):
    rows = "participant_id,score,a\n1,5,2.1\n2,6,2.4\n3,10,2.7\nMean,7,2.4\n"
    (root / "thickness.csv").write_text(rows)
    assert list(load_samples(root, target="score", feature="ct:thickness.csv").target) == [5, 6, 10]


def test_build_cohort_orders_computed_variables_as_the_options_do(root):
    create_files(root, GM)
    confounds = ["tiv", "gmv", "wmv", "csfv", "tbv"]
    (settings,) = load_analyses(root, None, {"target": "age", "confounds": confounds})
    computed = ComputedInputs([], set(confounds), lambda _, keys: ["1"] * len(keys))
    table = build_cohort(root, settings, computed).table
    assert [name for name in table if name in confounds] == confounds
