import gzip
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdrop as jd
from jaxdrop.data import idx
from jaxdrop.data.dataset import describe, with_train_size

pytestmark = pytest.mark.filterwarnings("ignore:.*(numbers the rows|is an id)")


@pytest.fixture
def frame(rng):
    columns = {"width": rng.normal(size=40).round(2), "height": rng.integers(9, size=40)}
    return pd.DataFrame(columns | {"label": ["cat", "None", "Straße", "a, b"] * 10})


def load_text(tmp_path, text, **options):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return jd.load_dataset(tmp_path / "t.csv", **options)


def test_preprocessing_is_fitted_on_the_training_split_alone(rng):
    x, y = rng.normal(3, 2, size=(50, 3)), np.arange(50) % 2
    data = jd.Dataset.from_arrays(x, y, x + 100, y, validation=False, scale="standard")
    assert_allclose(data.train.x, (x - x.mean(0)) / x.std(0), atol=1e-5)
    assert_allclose(data.test.x, (x + 100 - x.mean(0)) / x.std(0), atol=1e-4)
    assert_array_equal(data.preprocessing(x), data.train.x)


def test_pixels_share_one_scale(rng):
    images, y = rng.integers(256, size=(40, 2, 2), dtype=np.uint8), np.arange(40) % 2
    options = {"validation": False, "center": False}
    images[0] = [[0, 255], [1, 2]]
    for x in (images, 1.0 * images):
        scaled = jd.Dataset.from_arrays(x, y, x[:, ::-1], y, **options)
        assert_allclose(scaled.train.x, images.reshape(40, 4) / 255, rtol=1e-6)


def test_missing_splits_are_stratified_disjoint_and_repeatable():
    x, y = np.arange(200.0)[:, None], np.repeat([10, 9], [150, 50])
    data, again = (jd.Dataset.from_arrays(x, y, scale="none", center=False) for _ in range(2))
    assert data.classes == ("9", "10")
    assert describe(data) == describe(again)
    assert_array_equal(np.sort(np.concatenate([s.x for s in data.splits.values()]), axis=0), x)
    assert [split.labels.mean() for split in data.splits.values()] == [0.75] * 3


def test_smaller_training_sets_are_balanced_and_nested(digits):
    small, large = (with_train_size(digits, size).train for size in (50, 200))
    assert set(np.bincount(small.labels)) == {5}
    assert_array_equal(small.x, large.x[:50])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1.0, np.nan]] * 20, [0, 1] * 10, "row 0, column 1"),
        ([["a"]] * 20, [0, 1] * 10, "not all numbers"),
        ([[1.0]] * 20, [0] * 20, "single class"),
        ([[1.0]] * 20, np.arange(20) / 7, "regression target"),
        ([[1.0]] * 20, [0, 1] * 9 + [np.nan, 1], "no label at row 18"),
        ([[1.0]] * 20, [0, 1] * 9 + [1, 2], "'2' has too few"),
        ([[1.0]] * 20, np.eye(20, 2), "argmax"),
        (np.broadcast_to(0.0, (2**20, 2**12)), [0], "past the limit"),
    ],
)
def test_bad_arrays_are_refused(x, y, message):
    with pytest.raises(jd.InputError, match=message):
        jd.Dataset.from_arrays(x, y)


SAVED_AS = {
    "with pandas's index": lambda f: f.to_csv(),
    "with a shuffled index": lambda f: f.set_axis(np.arange(40) * 7 % 41).to_csv(),
    "with row numbers": lambda f: f.to_csv(),
    "with shuffled ids": lambda f: f.assign(SampleID=np.arange(40) * 7 % 41).to_csv(index=False),
    "by Excel": lambda f: "\ufeff" + f.to_csv(index=False, lineterminator="\r\n"),
    "in Germany": lambda f: f.to_csv(index=False, sep=";", decimal=","),
    "with tabs": lambda f: f.to_csv(index=False, sep="\t"),
    "under a title": lambda f: "My animals,,\n\n" + f.to_csv(index=False) + ",,\n\n",
    "with an empty column": lambda f: f.assign(**{"": ""}).to_csv(index=False),
    "with a capital": lambda f: f.rename(columns={"label": " Label "}).to_csv(index=False),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, frame, how):
    x = frame[["width", "height"]]
    clean = jd.Dataset.from_arrays(x, frame["label"], name="t.csv", scale="standard")
    assert describe(load_text(tmp_path, SAVED_AS[how](frame))) == describe(clean)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("height", "tall", "row 5, column 'height' holds 'tall'"),
        ("height", "inf", "row 5, column 'height' holds 'inf'"),
        ("height", "1,23", "holds .*another decimal mark"),
        ("label", "", "row 5, column 'label' is empty"),
        ("label", "NA", "row 5, column 'label' holds 'NA'"),
        ("label", "CAT", "row 5, column 'label' holds 'CAT'.*capitals"),
    ],
)
def test_a_bad_cell_is_refused_with_its_row_and_column(tmp_path, frame, column, cell, message):
    frame = frame.astype(str)
    frame.loc[3, column] = cell
    with pytest.raises(jd.InputError, match=message):
        load_text(tmp_path, frame.to_csv(index=False))


def test_two_decimal_marks_in_one_file_are_refused(tmp_path, frame):
    text = frame.assign(height="1.94").to_csv(index=False, sep=";", decimal=",")
    with pytest.raises(jd.InputError, match=r"row 2, column 'width' holds '0,13'.*one mark"):
        load_text(tmp_path, text)


def test_labels_that_look_the_same_are_one_class(tmp_path, frame):
    spellings = ["caf\u00e9 noir", "cafe\u0301 noir", "caf\u00e9\u00a0noir", "tea"]
    data = load_text(tmp_path, frame.assign(label=spellings * 10).to_csv(index=False))
    assert data.classes == ("caf\u00e9 noir", "tea")


def test_the_label_column_can_be_named(tmp_path, frame):
    text = frame.rename(columns={"label": "species"}).to_csv(index=False)
    with pytest.raises(jd.InputError, match=r"species.\n.*--label_column"):
        load_text(tmp_path, text)
    with pytest.raises(jd.InputError, match="UTF-8"):
        load_text(tmp_path, text.encode("cp1252"), label_column="species")
    assert "Straße" in load_text(tmp_path, text, label_column="species").classes


def test_npz_keeps_its_splits_and_never_unpickles(tmp_path, rng):
    x, y, path = rng.normal(size=(30, 2)), np.array(["b", "a"] * 15), tmp_path / "d.npz"
    np.savez(path, x_train=x, y_train=y, x_test=-x[:6], y_test=y[:6], x_val=2 * x[:4], y_val=y[:4])
    data = jd.load_dataset(path, center=False)
    assert describe(data).sizes == {"train": 30, "validation": 4, "test": 6}
    assert_allclose(data.test.x, -x[:6], rtol=1e-6)
    assert_array_equal(np.take(data.classes, data.train.labels), y)
    np.savez(path, x_train=x, y_train=y.astype(object))
    with pytest.raises(jd.InputError, match="astype"):
        jd.load_dataset(path)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_load_and_a_cut_one_is_named(tmp_path, rng, suffix):
    images = rng.integers(256, size=(40, 3, 3), dtype=np.uint8)
    for part, name in idx.FILES.items():
        own = images if "test" in part else 255 - images
        array = own if part[0] == "x" else np.arange(40, dtype=np.uint8) % 2
        raw = (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.tobytes()
        )
        (tmp_path / (name + suffix)).write_bytes(gzip.compress(raw) if suffix else raw)
    assert_allclose(
        jd.load_dataset(tmp_path, center=False).test.x * 255, images.reshape(40, 9), 1e-6
    )
    cut = tmp_path / (idx.FILES["x_train"] + suffix)
    cut.write_bytes(cut.read_bytes()[:-30])
    with pytest.raises(jd.InputError, match=f"{cut.name} is cut short"):
        jd.load_dataset("mnist", data_dir=tmp_path)


def test_a_prepared_tfds_set_loads_with_its_class_names(tmp_path):
    pytest.importorskip("tensorflow_datasets")
    pytest.importorskip("array_record")
    shutil.copytree(Path(__file__).parent / "fixtures/tfds", tmp_path, dirs_exist_ok=True)
    data = jd.load_dataset("tfds:shades", data_dir=tmp_path, center=False)
    assert describe(data).sizes == {"train": 18, "validation": 2, "test": 6}
    assert data.classes == ("dark", "light")
    assert_allclose(data.test.x.mean(axis=1), np.where(data.test.labels, 0.8, 0.2), rtol=1e-6)


@pytest.mark.parametrize("folds", [None, 5])
def test_the_validation_share_is_of_the_rows_that_are_not_tested(rng, folds):
    x, labels = rng.normal(size=(500, 3)), np.arange(500) % 2
    data = jd.Dataset.from_arrays(x, labels, folds=folds, validation_share=0.25)
    assert [len(split.x) for split in data.splits.values()] == [300, 100, 100]


def test_a_validation_share_that_cannot_hold_is_refused(rng):
    x, labels = rng.normal(size=(50, 3)), np.arange(50) % 2
    with pytest.raises(jd.InputError, match=r"above 0, up to 0\.5"):
        jd.Dataset.from_arrays(x, labels, validation_share=25)
    own = {"x_validation": x[:10] + 1, "y_validation": labels[:10]}
    for arguments in (own, {"validation": False}):
        with pytest.raises(jd.InputError, match="has no effect"):
            jd.Dataset.from_arrays(x, labels, validation_share=0.25, **arguments)
