"""Tables as people really make them give the right result, or a refusal that names the cause."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets

import jaxdrop as jd


@pytest.fixture
def frame(rng, command):
    x = rng.normal(size=(200, 2))
    return pd.DataFrame({"a": x[:, 0] + 10, "b": x[:, 1] + 5, "label": x.sum(axis=1) + 7})


def load(text, name="t.csv", **options):
    Path(name).write_text(text)
    return jd.load_dataset(name, **{"task": "regression"} | options)


def test_columns_of_very_different_sizes_are_standardised_and_pixels_are_not(rng):
    x, y = rng.normal(size=(200, 4)) * [0.01, 1, 10, 50], np.arange(200) % 2
    for data in (jd.load_dataset(pd.DataFrame(x).assign(label=y)), jd.Dataset.from_arrays(x, y)):
        assert_allclose(data.train.x.std(axis=0), 1, rtol=1e-4)
    digits = datasets.load_digits()
    pixels = jd.load_dataset(pd.DataFrame(digits.data).assign(label=digits.target))
    assert_array_equal(pixels.preprocessing.divisor, 16)


@pytest.mark.parametrize("word", ["Total", "Summe", ""])
def test_a_row_of_totals_is_left_out(frame, word):
    text = frame.assign(region=["north", "south"] * 100).to_csv(index=False)
    with pytest.warns(jd.JaxdropWarning, match="202"):
        summed = load(text + "{},{},{},{}\n".format(*frame.sum(), word))
    assert_array_equal(summed.train.x, load(text).train.x)


@pytest.mark.parametrize("cell", ["<0.5", "> 100", "trace"])
def test_a_detection_limit_among_numbers_is_refused_by_its_cell(frame, cell):
    frame["a"] = frame["a"].astype(str).mask(frame.index % 5 == 1, cell)
    with pytest.raises(jd.InputError, match=f"row 3, column 'a' holds '{cell}'"):
        load(frame.to_csv(index=False))


@pytest.mark.parametrize("labels", [np.arange(200) % 9 / 2 + 1, 25 + np.arange(200) % 40])
def test_labels_that_may_be_amounts_wait_for_a_task(frame, labels):
    with pytest.raises(jd.InputError, match=r"--task=regression.*--task=classification"):
        jd.load_dataset(frame.assign(label=labels))
    with pytest.raises(jd.InputError, match="--task=regression"):
        jd.Dataset.from_arrays(frame[["a", "b"]].to_numpy(), labels)
    data = jd.load_dataset(frame.assign(label=labels), task="classification", validation=False)
    assert data.num_classes == len(set(labels))
    assert jd.load_dataset(frame.assign(label=np.arange(200) % 12)).num_classes == 12


def test_a_row_that_lacks_a_cell_is_named(frame):
    lines = frame.to_csv(index=False).splitlines()
    lines[2] = "10.5,7.1"
    with pytest.raises(jd.InputError, match=r"(?i)row 3\b"):
        load("\n".join(lines))


def test_row_names_in_a_data_file_are_read(frame):
    with pytest.warns(jd.JaxdropWarning, match="left out"):
        assert load(frame.to_csv(sep="\t"), "t.data").columns == ("a", "b")


def test_the_columns_of_two_frames_are_matched_by_name(frame):
    x, y = frame[["a", "b"]], frame["label"] > 7
    same, turned = (
        jd.Dataset.from_arrays(x[:150], y[:150], x[150:][[*order]], y[150:])
        for order in ("ab", "ba")
    )
    assert_array_equal(same.test.x, turned.test.x)
    with pytest.raises(jd.InputError, match=r"Only one of x_train and x_test has [bc]"):
        jd.Dataset.from_arrays(x[:150], y[:150], x[150:].rename(columns={"b": "c"}), y[150:])


def test_a_sparse_arff_file_takes_a_few_times_its_dense_size(rng, command):
    rows = [
        ", ".join(f"{j} 1" for j in sorted(rng.choice(500, 5, replace=False))) + f", 500 {i % 2}"
        for i in range(2000)
    ]
    header = "".join(f"@attribute w{j} numeric\n" for j in range(500))
    text = f"@relation words\n{header}@attribute label {{0,1}}\n@data\n"
    text += "".join(f"{{{row}}}\n" for row in rows)
    tracemalloc.start()
    data = load(text, "t.arff", task=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.features == 500
    assert peak < 7 * 4 * 2000 * 500


def test_targets_whose_names_nest_are_trained(frame):
    frame["a/bias"] = frame["b"] - frame["a"]
    data = jd.load_dataset(frame, task="regression", label_columns=["a", "a/bias"])
    table = jd.sweep(toy.build, [{}], data, seeds=1, epochs=1).to_dataframe()
    assert np.isfinite(table[["test_rmse_a", "test_rmse_a/bias"]].to_numpy()).all()


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes", "digits"])
def test_a_real_table_loads_whole_as_a_spreadsheet_on_windows_saves_it(command, name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    options = {"label_column": "target", "task": "regression" if name == "diabetes" else None}
    frame.to_csv("t.csv", index=False, sep=";", decimal=",", lineterminator="\r\n")
    Path("t.csv").write_bytes(b"\xef\xbb\xbf" + Path("t.csv").read_bytes())
    clean, saved = (jd.load_dataset(source, **options) for source in (frame, "t.csv"))
    assert clean.features == frame.shape[1] - 1
    assert sum(len(split.x) for split in clean.splits.values()) == len(frame)
    assert_allclose(saved.train.x, clean.train.x, atol=1e-6)


def test_keels_dat_is_read(frame):
    header = "".join(f"@attribute {name} real [0.0, 20.0]\n" for name in frame)
    rows = frame.to_csv(index=False, header=False)
    text = f"@relation r\n{header}#@inputs a, b\n@outputs label\n@data\n{rows}"
    assert_allclose(load(text, "t.dat").train.x, load(frame.to_csv(index=False)).train.x, atol=1e-6)


@pytest.mark.parametrize(
    ("code", "values"),
    [(-999, np.arange(200) % 5), (-999.9, np.sin(range(200))), (-99, range(200))],
)
def test_a_code_for_a_missing_value_is_asked_about_and_can_count_as_empty(frame, code, values):
    coded, empty = (np.where(np.arange(200) % 19, values, cell) for cell in (code, np.nan))
    with pytest.raises(jd.InputError, match=f"'c' holds {code}, far"):
        jd.load_dataset(frame.assign(c=coded), task="regression")
    data = jd.load_dataset(frame.assign(c=coded), task="regression", missing_values=[code])
    assert_array_equal(
        data.train.x, jd.load_dataset(frame.assign(c=empty), task="regression").train.x
    )
    with pytest.raises(jd.InputError, match=f"target, and at row 0 .* is {code}"):
        jd.load_dataset(frame.assign(label=coded), task="regression")


def test_totals_above_the_rows_are_left_out_too(frame):
    with pytest.warns(jd.JaxdropWarning, match="Row 2 of t.csv is a total"):
        data = load(pd.concat([frame.sum().to_frame().T, frame]).to_csv(index=False))
    assert len(data.examples.targets) == 200


def test_many_binary_columns_are_no_pixels(rng):
    frame = pd.DataFrame(rng.integers(2, size=(200, 60))).assign(dose=rng.random(200) / 1000)
    data = jd.load_dataset(frame.assign(label=np.arange(200) % 2))
    assert_allclose(data.train.x.std(axis=0), 1, rtol=1e-4)


def test_an_open_ended_count_among_a_few_numbers_is_a_level(frame):
    children = np.where(np.arange(200) % 20, np.arange(200) % 3, "3+")
    assert load(frame.assign(children=children).to_csv(index=False)).features == 6
