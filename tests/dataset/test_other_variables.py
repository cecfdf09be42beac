"""The unused variables that tables of predictions carry."""

from tests.table_helpers import SUBJECT_COUNT, load_samples, write_dataset


def test_read_other_variables_gives_unused_columns_without_missing_codes(tmp_path):
    write_dataset(tmp_path, iq=["-9", "007", *["100"] * (SUBJECT_COUNT - 2)])
    samples = load_samples(tmp_path, missing_values=["-9"])

    others = samples.read_other_variables(samples.table.iloc[[1, 0]])

    assert others.to_dict("list") == {"iq": ["007", ""]}


def test_read_other_variables_limits_column_count(tmp_path):
    write_dataset(tmp_path, **{f"item{index}": ["x"] * SUBJECT_COUNT for index in range(80)})
    samples = load_samples(tmp_path)

    assert list(samples.read_other_variables(samples.table)) == [f"item{i}" for i in range(50)]
