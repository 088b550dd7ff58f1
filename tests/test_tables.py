"""Tables as people have them."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop import limits
from jaxdrop.data.dataset import describe


@pytest.fixture
def frame(rng):
    columns = {"a": rng.normal(size=60).round(3), "b": rng.normal(size=60).round(3)}
    return pd.DataFrame(columns | {"label": ["no", "yes"] * 30})


@pytest.fixture
def load(tmp_path):
    def from_text(text, **options):
        text = text if isinstance(text, str) else text.to_csv(index=False)
        (tmp_path / "t.csv").write_text(text)
        return jd.load_dataset(tmp_path / "t.csv", **options)

    return from_text


def same(a, b):
    return describe(a).checksum == describe(b).checksum


def rows_of(data, frame):
    """Each split's row numbers, known by the first column."""
    a = frame["a"].to_numpy()
    raw = {
        k: x[:, 0] * data.preprocessing.divisor[0] + data.preprocessing.offset[0]
        for k, (x, _) in data.splits.items()
    }
    return {name: np.abs(values[:, None] - a).argmin(axis=1) for name, values in raw.items()}


def test_text_is_encoded_and_gaps_are_filled_by_the_training_rows_alone(load, frame):
    rows = rows_of(load(frame), frame)
    frame["plan"] = ["basic", "Plus", " plus", None] * 15
    frame.loc[rows["test"][0], "plan"] = "unheard of"
    frame.loc[rows["test"][1], "b"] = np.nan
    frame.loc[rows["test"][2:], "b"] += 100
    data = load(frame, scale="none", center=False)
    assert data.columns == ("a", "b", "plan=", "plan=basic", "plan=plus")
    assert_array_equal(data.train.x[:, 2:], np.eye(3)[np.array([1, 2, 2, 0])[rows["train"] % 4]])
    assert not data.test.x[0, 2:].any()
    assert_allclose(data.test.x[1, 1], frame["b"][rows["train"]].median())
    assert_allclose(load(frame).train.x.std(axis=0), 1, rtol=1e-5)


def test_every_kind_of_file_and_a_dataframe_read_alike(load, frame, tmp_path):
    pytest.importorskip("openpyxl")
    frame = frame.assign(plan=["x", "y", None] * 20, b=frame["b"].where(frame.index != 7))
    frame.to_csv(tmp_path / "t.csv.gz", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    for source in (frame, *(tmp_path / f"t.{kind}" for kind in ("csv.gz", "parquet", "xlsx"))):
        assert same(jd.load_dataset(source), load(frame))
    assert not same(load(frame.fillna({"b": 5})), load(frame))


def test_all_of_a_files_problems_are_named_at_once(load, frame):
    frame = frame.astype(str)
    frame.loc[3, "a"], frame.loc[9, "b"], frame.loc[20, "label"] = "1.2x", "tall", ""
    with pytest.raises(jd.InputError, match=r"(?s)row 5.*'1\.2x'.*row 11.*'tall'.*row 22.*empty"):
        load(frame)


@pytest.mark.parametrize(
    ("column", "why"),
    [
        ({"note": [f"note {i} of many" for i in range(60)]}, "free text or nearly unique"),
        ({"Id": np.arange(60) * 7919 % 61}, "is an id"),
        ({"index": np.arange(1, 61)}, "numbers the rows"),
    ],
)
def test_a_useless_column_is_left_out_with_a_warning_unless_it_is_asked_for(
    load, frame, column, why
):
    with pytest.warns(jd.JaxdropWarning, match=why):
        assert same(load(frame.assign(**column)), load(frame))
    assert same(load(frame.assign(**column), ignore_columns=list(column)), load(frame))
    data = load(frame.assign(**column), feature_columns=["b", *column], scale="standard")
    assert {name.partition("=")[0] for name in data.columns} == {"b", *column}


def test_a_header_of_numbers_is_refused_unless_it_is_explained_or_pandas_wrote_it(load, frame):
    frame["label"] = [0, 1] * 30
    bare = frame.to_csv(index=False, header=False)
    with pytest.raises(jd.InputError, match="--noheader"):
        load(bare, label_column="0")
    assert same(load(bare, header=False, label_column="3"), load(frame))
    assert same(load(frame.set_axis(range(3), axis=1), label_column="2"), load(frame))
    assert same(load("400,450,1\n" + bare, header=True, label_column="1"), load(frame))


def test_a_group_stays_on_one_side_of_every_split(load, frame):
    frame["patient"] = [f"p{i // 4}" for i in range(60)]
    data = load(frame, group_column="patient")
    assert data.columns == ("a", "b")
    assert sum(len(set(rows // 4)) for rows in rows_of(data, frame).values()) == 15


def test_a_point_that_may_group_thousands_is_refused_until_the_mark_is_given(load):
    text = "age;income;label\n" + "".join(
        f"{20 + 7 * i % 41};{v};{i // 2 % 2}\n" for i, v in enumerate(["951", "1.210"] * 20)
    )
    with pytest.raises(jd.InputError, match=r"(?s)row 3.*'1\.210'.*--decimal"):
        load(text)
    assert load(text, decimal="comma", scale="none", center=False).train.x.max() == 1210


def test_a_large_offset_is_removed_before_the_cast_and_other_columns_keep_their_bits(load, frame):
    data = load(frame.assign(time=1_700_000_000 + np.arange(60) * 7 % 31), scale="standard")
    assert_allclose(data.train.x[:, 2].std(), 1, rtol=1e-4)
    assert len(set(data.train.x[:, 2])) > 20
    assert_array_equal(data.train.x[:, :2], load(frame, scale="standard").train.x)


@pytest.mark.parametrize("minus", [r"(\1)", r"\1-", "\N{MINUS SIGN}\\1"])
def test_a_minus_is_read_however_it_is_written(load, frame, minus):
    assert same(load(re.sub(r"-([\d.]+)", minus, frame.to_csv(index=False))), load(frame))


def test_codes_are_categories_if_they_are_declared_so(load, frame):
    frame["code"] = [10, 20, 999] * 20
    data = load(frame, text_columns=["code"])
    assert data.columns[2:] == ("code=10", "code=20", "code=999")
    assert same(jd.load_dataset(frame.astype({"code": "category"})), data)


def test_a_column_of_lists_is_left_out(frame):
    with pytest.warns(jd.JaxdropWarning, match="'vector'.*left out"):
        jd.load_dataset(frame.assign(vector=[[i] for i in range(60)]))


def test_trailing_commas_change_nothing(load, frame):
    header, *rows = frame.to_csv(index=False).splitlines()
    assert same(load("\n".join([header, *(f"{row}," for row in rows)])), load(frame))


def test_an_npz_names_its_unused_arrays_and_its_undecodable_labels(tmp_path, frame):
    x, path = frame[["a", "b"]].to_numpy(), tmp_path / "d.npz"
    np.savez(path, x_train=x, y_train=[0, 1] * 30, test_x=x, test_y=[0, 1] * 30)
    with pytest.warns(jd.JaxdropWarning, match="test_x, test_y, which are not used"):
        jd.load_dataset(path)
    np.savez(path, x_train=x, y_train=[b"caf\xe9", b"tea"] * 30)
    with pytest.raises(jd.InputError, match="not UTF-8"):
        jd.load_dataset(path)


def test_a_table_reads_the_same_in_pieces(load, frame, monkeypatch):
    frame["count"] = [*np.arange(59) * 7 % 11 * 10, 300]
    frame["code"] = [*np.arange(30) // 15, *"xxxyyy" * 5]
    whole = load(frame)
    monkeypatch.setattr("jaxdrop.data.tables.delimited._CELLS_AT_ONCE", 50)
    assert same(load(frame), whole)
    assert whole.columns[2:] == ("count", "code=0", "code=1", "code=x", "code=y")


def test_the_size_limit_holds_for_unpacked_bytes(tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,label\n" + b"1,0\n" * 9999))
    monkeypatch.setattr(limits, "TABLE_BYTES", 1000)
    with pytest.raises(jd.InputError, match=r"unpacked bytes.*past the limit"):
        jd.load_dataset(tmp_path / "t.csv.gz")


def test_a_numeric_target_without_the_flag_gets_a_message_that_names_it(load, frame):
    with pytest.raises(jd.InputError, match="--task=regression"):
        load(frame, label_column="b", ignore_columns=["label"])


def test_the_command_gives_an_account_and_says_when_nothing_beats_the_majority(
    command, frame, no_figures
):
    frame = frame.assign(
        label=["rare"] * 6 + ["usual"] * 54, plan=["x", "y", None] * 20, id=range(60)
    )
    frame.to_csv("t.csv", index=False)
    flags = ["--model=softmax", "--batch_size=full", "--init_scale=0", "--epochs=2"]
    flags.append("--metric=error")
    status, output = command("run", "--dataset=t.csv", *flags)
    assert status == 0
    for line in (
        "table:    60 rows, with the target 'label'",
        "encoded:  plan (3 values)",
        "filled:   plan (20 cells)",
        "left out: id",
        "classes:  rare, usual",
        "no arm beats always guessing: the majority class gives 8.33% test error",
    ):
        assert line in output
