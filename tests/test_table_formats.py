"""Each format, and each way that a table could be misread without a word."""

import csv
import datetime
import decimal
import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import parquet

import jaxdrop as jd
from jaxdrop.data.dataset import describe
from jaxdrop.data.tables.encoding import Column, FileFormat, encode
from jaxdrop.data.tables.new_rows import read_examples


@pytest.fixture
def frame(rng):
    return pd.DataFrame(
        {
            "a": (1.101 + rng.permutation(60) / 100).round(3),
            "colour": rng.choice(["dark red", "blue", "grün"], 60),
            "label": ["no", "yes"] * 30,
        }
    )


@pytest.fixture
def write(tmp_path):
    def to_file(name, text):
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        return tmp_path / name

    return to_file


def checksum(source, **options):
    return describe(jd.load_dataset(source, **options)).checksum


def as_new_rows(source, data):
    fitted = data.preprocessing
    return encode(fitted.encoding, read_examples(source, fitted.encoding, fitted.file_format))


def shares(rng, dtype=np.float64):
    return rng.dirichlet(np.ones(7), 60).astype(dtype).sum(axis=1)


NEARLY_CONSTANT = {
    "a sum": shares,
    "a large sum": lambda rng: -1e9 * shares(rng),
    "a huge sum": lambda rng: 1e20 * shares(rng),
    "a tiny sum": lambda rng: 1e-12 * shares(rng),
    "a difference": lambda rng: shares(rng) - 1,
    "in float32": lambda rng: shares(rng, np.float32),
    "a difference in float32": lambda rng: shares(rng, np.float32) - 1,
    "in 15 digits": lambda rng: rng.choice([0.999999999999999, 1, 1.00000000000001], 60),
}


@pytest.mark.parametrize("kind", NEARLY_CONSTANT)
def test_a_column_that_is_constant_but_for_rounding_is_not_scaled_up(frame, write, rng, kind):
    frame["total"] = total = NEARLY_CONSTANT[kind](rng)
    assert np.ptp(total) > 0
    for source in (frame, write("t.csv", frame.to_csv(index=False))):
        data = jd.load_dataset(source)
        assert data.preprocessing.divisor[-1] == 1
        assert np.abs(data.train.x[:, -1]).max() < 1e-6
    for scale in ("standard", "unit"):
        data = jd.Dataset.from_arrays(total[:, None], frame["label"], scale=scale, center=False)
        assert data.preprocessing.divisor == 1


@pytest.mark.parametrize(
    ("offset", "step"), [(0, 1.6e-19), (1.7e9, 0.001), (1e14, 1), (1e6, 0.25), (1, 1e-9)]
)
def test_a_small_but_real_spread_is_scaled(frame, rng, offset, step):
    data = jd.load_dataset(frame.assign(fine=offset + step * rng.integers(3, size=60)))
    assert_allclose(data.train.x[:, -1].std(), 1, rtol=1e-3)


def test_a_row_may_be_longer_than_the_csv_modules_limit(frame, write):
    limit = csv.field_size_limit()
    wide = frame.rename(columns={"a": "a" * limit})
    assert checksum(write("t.csv", wide.to_csv(index=False))) == checksum(frame)
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#VALUE!", "#REF!"])
def test_a_workbooks_error_cell_is_a_gap(frame, tmp_path, error):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame([[error, "checked"]]).to_excel(book, sheet_name="notes", header=False)
        frame.assign(a=[error, *frame["a"][1:]]).to_excel(book, sheet_name="data", index=False)
    assert checksum(tmp_path / "t.xlsx") == checksum(frame.assign(a=[None, *frame["a"][1:]]))


@pytest.mark.parametrize("option", [None, "comma"])
def test_typed_numbers_are_not_read_with_the_texts_decimal_comma(frame, tmp_path, option):
    pytest.importorskip("openpyxl")
    expected = checksum(frame.assign(a=[1.5, *frame["a"][1:]]))
    mixed = frame.assign(a=["1,5", *frame["a"][1:]])
    mixed.to_excel(tmp_path / "t.xlsx", index=False)
    assert checksum(tmp_path / "t.xlsx", decimal=option) == expected
    assert checksum(mixed, decimal=option) == expected
    frame.assign(a=frame["a"].map(str).map(decimal.Decimal)).to_parquet(tmp_path / "t.parquet")
    assert checksum(tmp_path / "t.parquet", decimal=option) == checksum(frame)


def test_typed_numbers_do_not_settle_what_a_comma_in_text_means(frame, tmp_path):
    pytest.importorskip("openpyxl")
    frame.assign(b="1,234").to_excel(path := tmp_path / "t.xlsx", index=False)
    with pytest.raises(jd.InputError, match="--decimal=point"):
        jd.load_dataset(path)
    assert set(read_examples(path, [Column("b", 0.0)], FileFormat("."))["b"]) == {1234}


def test_a_category_of_numbers_stays_one_in_parquet_and_arrow(frame, tmp_path):
    frame["code"] = pd.Categorical([10, 20, 999] * 20)
    frame.to_parquet(tmp_path / "pandas.parquet")
    table = pa.Table.from_pandas(frame).replace_schema_metadata()
    parquet.write_table(table, tmp_path / "arrow.parquet")
    for source in (*tmp_path.iterdir(), table.to_pandas(types_mapper=pd.ArrowDtype)):
        data = jd.load_dataset(source)
        assert data.columns[-3:] == ("code=10", "code=20", "code=999")
    # A folder that took them for numbers goes on doing so.
    rows = read_examples(tmp_path / "pandas.parquet", [Column("code", 0.0)], FileFormat())
    assert list(rows["code"][:3]) == [10, 20, 999]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", ", "])
@pytest.mark.parametrize("closing", [{39: '12" pipe'}, {39: '12"'}, {5: '12"'}, {}])
def test_a_stray_quote_is_refused_by_line(frame, write, delimiter, closing):
    for row, cell in {4: '"big one', **closing}.items():
        frame.loc[row, "colour"] = cell
    rows = [frame.columns, *frame.astype(str).values]
    with pytest.raises(jd.InputError, match="line 6 opens a quote"):
        jd.load_dataset(write("t.txt", "\n".join(map(delimiter.join, rows))))


def test_quoted_prose_may_have_several_lines(frame, write):
    frame["colour"] = ["Dear Ann,\nthanks, and bye", 'a 12" pipe', "one\ntwo"] * 20
    for delimiter in ",\t":
        assert checksum(write("t.csv", frame.to_csv(index=False, sep=delimiter))) == checksum(frame)


def test_codes_that_differ_only_in_their_zeros_are_kept_apart(frame, write):
    frame["colour"] = ["250.0", "250.00", "250"] * 20
    path = write("t.csv", frame.to_csv(index=False))
    data = jd.load_dataset(path, text_columns=["colour"])
    assert data.columns[1:] == ("colour=250", "colour=250.0", "colour=250.00")
    assert_array_equal(as_new_rows(path, data)[:3, 1:], np.eye(3)[[1, 2, 0]])
    # A folder that merged them goes on doing so.
    merged = read_examples(path, [Column("colour", categories=("250",))], FileFormat())
    assert set(merged["colour"]) == {"250"}
    with pytest.raises(jd.InputError, match=r"row 3.*'250\.00'.*same number"):
        jd.load_dataset(path, label_column="colour", text_columns=["colour"])


def test_whole_codes_that_were_saved_as_floats_keep_their_short_names(frame, write):
    path = write("t.csv", frame.assign(colour=[1, 2, None] * 20).to_csv(index=False))
    data = jd.load_dataset(path, text_columns=["colour"])
    assert data.columns[1:] == ("colour=", "colour=1", "colour=2")


LAYOUTS = {
    "aligned.data": '  {}    "{}"\t{}  \r\n',
    "adult.test": "{}, {}, {}\n",
    "packed.data.gz": '{} "{}" {}\n',
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_ucis_files_are_read_for_training_and_as_new_rows(frame, write, name):
    frame.loc[7, "a"], frame.loc[[0, 9], "colour"] = None, "a|b"
    rows = [LAYOUTS[name].format(*row) for row in frame.astype(object).fillna("?").values]
    path = write(name, "".join(["|1x3 Cross, validator\n\n", *rows, "| The end\n\n"]))
    data = jd.load_dataset(path, header=False, label_column="3")
    assert describe(data).checksum == checksum(frame)
    assert_array_equal(as_new_rows(path, data), as_new_rows(frame, jd.load_dataset(frame)))
    named = write(name, "".join(["| A note\n \n", LAYOUTS[name].format(*frame.columns), *rows]))
    assert checksum(named) == checksum(frame)


def test_a_comma_within_quotes_does_not_make_a_file_comma_separated(frame, write):
    frame.loc[[0, 9], "colour"] = "red, dark"
    path = write("t.data", frame.to_csv(index=False, header=False, sep=" "))
    assert checksum(path, header=False, label_column="3") == checksum(frame)


def test_a_short_row_between_spaces_is_refused(write):
    with pytest.raises(jd.InputError, match="row 21 has fewer than 3 cells"):
        jd.load_dataset(write("t.data", "0 1 2\n1 4 ?\n" * 10 + "1 2\n"), header=False)


@pytest.mark.parametrize(("name", "row"), [("t.data", 1), ("t.csv", 4)])
def test_a_row_that_holds_the_targets_number_is_not_taken_for_the_header(write, name, row):
    path = write(name, "".join(f"{i}, State-gov, {'ab'[i % 2]}\n" for i in range(60)))
    with pytest.raises(jd.InputError, match=f"no header: row {row} .*--noheader"):
        jd.load_dataset(path, label_column="3")


ARFF = """% A comment
@RELATION two words
@ATTRIBUTE\ta\tINTEGER [0, 2]
@Attribute 'colour' { 'dark red', blue, "grün" }
@attribute code {10,20}
@attribute label string

@DATA
% Another
"""


@pytest.mark.parametrize("name", ["t.arff", "T.ARFF.gz"])
def test_arff_is_read_with_its_types_for_training_and_as_new_rows(frame, write, name):
    frame.loc[0, "colour"], frame.loc[3, ["a", "colour"]] = "blue", None
    frame["code"] = pd.Categorical([10, 20, 20] * 20)
    spelt = {"dark red": "'dark red'", "grün": '"grün"'}
    cells = frame[["a", "colour", "code", "label"]].astype(object).fillna("?").replace(spelt)
    path = write(name, ARFF + "".join("{}, {},{},{}\n".format(*row) for row in cells.values))
    data = jd.load_dataset(path)
    assert describe(data).checksum == checksum(frame)
    assert_array_equal(as_new_rows(path, data), as_new_rows(frame, data))
    with pytest.raises(jd.InputError, match=r"5% not found.*line 10"):
        jd.load_dataset(write(name, ARFF + "1,5%,10,no\n"))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", ARFF + "1,blue,10,no\n", r"ARFF file.*\.arff"),
        ("t.data", ARFF + "1,blue,10,no\n", r"ARFF file.*\.arff"),
        ("t.txt", "1.5  640.0  4\n2.5  507.0  7\n" * 9, r"separated by spaces.*\.data"),
        ("t.csv.gz", "a colour label\n" + "1.5 blue no\n" * 9, r"separated by spaces.*\.data"),
        ("t.dat", "1.5 640.0 4\n", r"\.data for columns that are separated by spaces"),
        *(
            (name, "+1 1:0.5 7:1e-3\n-1\n-1 2:1\n" * 9, "LIBSVM")
            for name in ("t.txt", "t.data", "t.arff", "t.svm", "t.libsvm.gz", "a9a")
        ),
    ],
)
@pytest.mark.parametrize("header", [None, False])
def test_a_file_of_another_format_is_refused_by_that_name(frame, write, name, text, cause, header):
    fitted = jd.load_dataset(frame).preprocessing
    with pytest.raises(jd.InputError, match=cause):
        jd.load_dataset(write(name, text), header=header, label_column="3")
    with pytest.raises(jd.InputError, match=cause):
        read_examples(write(name, text), fitted.encoding, fitted.file_format, header)


DAYS = pd.Series(pd.date_range("2024-01-25", periods=15, freq="19D").repeat(4))
SPELLINGS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%A, %B %d, %Y", "%Y%m%d"]
SPELLINGS += ["%Y-%m-%dT10:30:00Z", "%m/%d/%Y 1:05 PM", "%b %Y", "%Y-%m"]


@pytest.mark.parametrize(
    "dates",
    [
        *(DAYS.dt.strftime(spelling) for spelling in SPELLINGS),
        DAYS,
        DAYS.dt.tz_localize("UTC"),
        DAYS.dt.to_period("W"),
        DAYS.map(datetime.datetime.date),
    ],
    ids=lambda dates: str(dates[0]),
)
def test_dates_in_any_spelling_are_asked_about_and_can_group_their_rows(frame, dates):
    with pytest.raises(jd.InputError, match=r"(?s)holds dates.*--group_column=day"):
        jd.load_dataset(frame.assign(day=dates))
    data = jd.load_dataset(frame.assign(day=dates), group_column="day")
    assert data.columns == jd.load_dataset(frame).columns
    assert data.examples.groups.tolist() == pd.factorize(dates)[0].tolist()


@pytest.mark.parametrize(
    "values",
    [["1.2.3", "1.10.2"], ["10-19", "20-29"], ["may", "jun"], [2019, 2020], [20240199, 20240101]],
)
def test_what_only_resembles_dates_gets_no_warning(frame, values):
    assert jd.load_dataset(frame.assign(b=np.repeat(values, 30))).columns[-1].startswith("b")
