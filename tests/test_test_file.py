"""A table's official test rows, and its several columns of targets."""

import numpy as np
import pandas as pd
import pytest

import jaxdrop as jd
from jaxdrop.data.tables.new_rows import read_examples


def people(rng, rows):
    return pd.DataFrame(
        {
            "age": rng.normal(40, 10, rows),
            "job": rng.choice(["clerk", "smith"], rows),
            "label": rng.choice(["<=50K", ">50K"], rows),
        }
    )


def test_preprocessing_is_the_training_files_and_columns_go_by_name(rng):
    train, test = people(rng, 60), people(rng, 10)
    test["age"] += 100
    test.loc[0, ["age", "job"]] = np.nan, "pilot"
    with pytest.warns(jd.JaxdropWarning) as caught:
        data = jd.load_dataset(train, test_file=test[["label", "job", "age"]], validation=False)
    assert ["filled" in str(caught[0].message), "pilot" in str(caught[1].message)] == [True, True]

    def encoded(rows):
        age = rows["age"].fillna(train["age"].median())
        return np.column_stack([age, rows["job"] == "clerk", rows["job"] == "smith"])

    expected = (encoded(test) - encoded(train).mean(0)) / encoded(train).std(0)
    np.testing.assert_allclose(data.test.x, expected, atol=1e-5)
    np.testing.assert_array_equal(data.test.labels, test["label"] == ">50K")
    assert len(data.train.x) == 60


def test_labels_that_end_in_a_full_stop_as_in_uci_adult(rng, tmp_path):
    def lines(rows, end):
        return "".join(f"{age:.3f}, {job}, {label}{end}\n" for age, job, label in rows.values)

    (tmp_path / "a.data").write_text(lines(people(rng, 60), "") + "\n")
    (tmp_path / "a.test").write_text("|1x3 Cross validator\n" + lines(test := people(rng, 20), "."))
    with pytest.warns(jd.JaxdropWarning, match="ends in a full stop"):
        data = jd.load_dataset(
            tmp_path / "a.data", test_file=tmp_path / "a.test", header=False, label_column="3"
        )
    np.testing.assert_array_equal(np.array(data.classes)[data.test.labels], test["label"])


def test_training_rows_that_share_a_group_with_the_test_file_are_left_out(rng):
    train = people(rng, 60).assign(town=np.arange(60) // 3)
    test = people(rng, 6).assign(town=np.arange(6) // 3)
    with pytest.warns(jd.JaxdropWarning, match="6 of the 60 train rows .* left out"):
        data = jd.load_dataset(train, test_file=test, group_column="town", validation=False)
    assert len(data.train.x) == 54
    assert np.unique(data.test_groups, return_counts=True)[1].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop(columns="age"), {}, "no column named 'age'"),
        (lambda t: t.drop(columns="label"), {}, "no column named 'label'"),
        (lambda t: t.assign(label="rich"), {}, "row 0.*'rich'.*no such class"),
        (lambda t: t.assign(age="old"), {}, "column 'age' holds 'old'"),
        (lambda t: "absent.csv", {}, "no file absent.csv"),
        (lambda t: t, {"folds": 3}, "Folds test on every row"),
    ],
)
def test_a_test_file_that_does_not_match_is_refused(rng, change, options, message):
    with pytest.raises(jd.InputError, match=message):
        jd.load_dataset(people(rng, 60), test_file=change(people(rng, 10)), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "regression", "label_columns": ["a", "gap"]}, "row 2, column 'gap' is empty"),
        ({"task": "multilabel", "label_columns": ["a", "gap"]}, "row 2, column 'gap' is empty"),
        ({"task": "multilabel", "label_columns": ["a", "age"]}, "column 'age'.*0 or 1"),
        ({"task": "multilabel", "label_columns": ["a", "a"]}, "twice"),
        ({"label_columns": ["a", "gap"]}, "--task=multilabel"),
        ({"label_columns": ["a"], "label_column": "gap"}, "one or the other"),
        ({"task": "tokens"}, "A table holds no tokens"),
    ],
)
def test_columns_that_cannot_be_targets_are_refused(rng, options, message):
    table = people(rng, 20).assign(a=[0, 1] * 10, gap=[0, 1, np.nan, 1, *[0] * 16])
    with pytest.raises(jd.InputError, match=message):
        jd.load_dataset(table, **options)


def test_new_rows_without_a_header_may_lack_all_the_targets(rng, tmp_path):
    rows = rng.normal(size=(30, 4))
    np.savetxt(tmp_path / "t.data", rows)
    np.savetxt(tmp_path / "new.data", rows[:, [1, 3]])
    options = {"task": "regression", "header": False, "label_columns": ["3", "1"]}
    fitted = jd.load_dataset(tmp_path / "t.data", **options).preprocessing
    new = read_examples(tmp_path / "new.data", fitted.encoding, fitted.file_format)
    np.testing.assert_allclose(new[["2", "4"]], rows[:, [1, 3]])
