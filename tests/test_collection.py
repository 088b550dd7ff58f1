"""The real tables that come with the installation, and their suite."""

import collections

import numpy as np
import pandas as pd
import pytest

import jaxdrop as jd
from jaxdrop.cli import flags, suite
from jaxdrop.data import collection
from jaxdrop.settings.methods import METHODS


def test_every_table_of_the_suite_loads_meets_its_rule_and_is_recorded():
    arguments = suite.suite_arguments(
        flags.parse("run", ["--suite=tables", "--arm=dropout", "--arm=wide:hidden=8"])
    )
    tasks = collections.Counter()
    for own in arguments["data"].values():
        data, arms = own["data"], {point["arm"] for point in own["points"]}
        rows = pd.DataFrame(np.reshape(x := data.examples.xs["train"], (len(x), -1)))
        assert len(rows) >= 300
        assert len(rows.drop_duplicates()) >= 200
        assert data.features <= 150
        assert own["baseline"] == "plain"
        assert arms == {"wide"}, "The record is outdated."
        recorded = {method["point"]["arm"] for method in own["recorded"]["methods"]}
        assert recorded >= {*METHODS, "longer", "linear", "trees"} - {"label_smoothing"}
        tasks[data.task] += 1
    assert tasks == {"classification": 25, "regression": 25}
    too_small = {"cleveland", "glass", "new_thyroid", "spectf"}
    assert collection.entries().keys() - arguments["data"].keys() == too_small


@pytest.mark.parametrize(
    ("change", "said"), [({"sha256": "0123"}, "has been changed"), ({"file": "gone"}, "is missing")]
)
def test_a_table_that_is_changed_or_missing_is_refused_by_name(monkeypatch, change, said):
    entry = collection.entries()["pima"] | change
    monkeypatch.setattr(collection, "entries", lambda: {"pima": entry})
    with pytest.raises(jd.InputError, match=f"table pima .*{said}.*pip install"):
        jd.load_dataset("table:pima")


def test_a_column_to_ignore_must_be_in_the_table():
    assert jd.load_dataset("table:pima", ignore_columns=["Plas"]).features == 7
    with pytest.raises(jd.InputError, match=r"plas.*Plas"):
        jd.load_dataset("table:pima", ignore_columns=["plas"])
