"""Reports of made-up results, whose right reading is known."""

import dataclasses
import html
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxdrop as jd
from jaxdrop.analysis import wording
from jaxdrop.analysis.study import Study
from jaxdrop.store.formats import load_manifest
from jaxdrop.store.tidy import cell, metric_columns


def made_up(folder, *rows, validation=True):
    """Each row is a point, its validation error, and its test error by seed (None: diverged)."""
    manifest = load_manifest(Path(__file__).parent / "fixtures/format_1")
    if not validation:
        del manifest.data.sizes["validation"]
    settings = [{"epochs": 1, **point} for point, _, _ in rows]
    seeds = [list(errors) for _, _, errors in rows]
    dataclasses.replace(manifest, settings=settings, seeds=seeds, chunks=[]).save(folder)
    table = [
        {name: cell(value) for name, value in point.items()}
        | dict.fromkeys(metric_columns(manifest.metrics, manifest.step_metrics), 0.5)
        | {"seed": seed, "epoch": 1, "status": "diverged" if error is None else "ok"}
        | {"validation_error": held_out if validation else np.nan, "test_error": error}
        for point, (_, held_out, errors) in zip(settings, rows, strict=True)
        for seed, error in errors.items()
    ]
    pd.DataFrame(table).to_csv(folder / "results.csv", index=False)
    return jd.load_results(folder)


def around(error):
    return {seed: error * (1 + 0.01 * seed) for seed in range(1, 6)}


def test_tuning_reads_validation_error_only_and_pays_for_divergence(tmp_path):
    rows = [
        ({"arm": "a", "learning_rate": 0.1}, 0.2, around(0.2)),
        ({"arm": "b", "learning_rate": 0.1}, 0.2, around(0.3)),
        ({"arm": "b", "learning_rate": 0.2}, 0.3, around(0.1)),
        ({"arm": "b", "learning_rate": 0.3}, 0.1, around(0.1) | {1: None}),
    ]
    study = Study(made_up(tmp_path, *rows))
    assert study.groups[1].tuned == {"learning_rate": 0.1}
    assert [c.verdict for c in study.comparisons] == ["worse"]
    assert len(Study(made_up(tmp_path, *rows, validation=False)).comparisons) == 3


def test_arms_are_compared_at_each_value_of_the_other_axes(tmp_path):
    results = made_up(
        tmp_path,
        ({"arm": "a", "size": 1}, 0.1, around(0.4)),
        ({"arm": "a", "size": 2}, 0.1, around(0.1)),
        ({"arm": "b", "size": 2}, 0.1, around(0.2)),
        ({"arm": "b", "size": 1}, 0.1, around(0.3)),
    )
    assert [(c.label, c.baseline, c.verdict) for c in Study(results).comparisons] == [
        ("b size=2", "a size=2", "worse"),
        ("b size=1", "a size=1", "better"),
    ]


def test_arms_of_unequal_lengths_meet_in_the_order_in_which_they_were_asked_for(tmp_path):
    lengths = [("a", 2), ("b", 2), ("a", 6), ("b", 6), ("a", 4), ("b", 8)]
    results = made_up(tmp_path, *(({"arm": a, "epochs": n}, 0.1, around(0.1)) for a, n in lengths))
    assert [(c.label[-1], c.baseline[-1]) for c in Study(results).comparisons] == [
        ("2", "2"),
        ("6", "6"),
        ("8", "4"),
    ]


def test_an_arm_with_another_task_gets_no_verdict(tmp_path):
    sides = {"zero": "0", "same": "0", "one": "1", "all": None}
    rows = [({"arm": arm, "positive_class": c}, 0.1, around(0.1)) for arm, c in sides.items()]
    study = Study(made_up(tmp_path, *rows))
    assert [c.label for c in study.comparisons] == ["same"]
    assert "Not compared, since the baseline tells other classes apart: one, all." in wording.notes(
        study
    )
    study.data.classes[:] = ["0", "1"]
    assert len(Study(study.results).comparisons) == 3


def test_pairs_follow_seeds_and_diverged_runs_are_shown(tmp_path):
    base, other = {1: 0.125, 2: None, 3: 0.25, 4: 0.5}, {2: 0.9, 3: 0.375, 4: 0.75, 5: 0.9}
    report = jd.report(made_up(tmp_path, ({"arm": "a"}, 0.1, base), ({"arm": "b"}, 0.1, other)))
    assert report.comparisons[0].differences == {3: 0.125, 4: 0.25}
    for text in (report.text, report.path.read_text()):
        assert "1 of 8 runs diverged" in text
        assert "undecided" in text
        assert "no difference" not in text
        assert "over seeds on this one test set" in text


def test_users_names_stay_text_and_a_grid_gets_its_figures(tmp_path):
    name = r"=<script>x</script> $\bad{ | _50% & [a](b)"
    points = jd.grid(arm=["a", name], keep=[0.5, 0.8], learning_rate=[0.01, 0.1])
    page = jd.report(made_up(tmp_path, *((p, 0.1, around(0.1)) for p in points))).path.read_text()
    assert "<script>" not in page
    assert name in html.unescape(page)
    assert page.count('src="data:image/png') == page.count("src=") == 5
    assert (tmp_path / "figures/heat_map.pdf").read_bytes().startswith(b"%PDF")
    markdown = r"=&lt;script&gt;x&lt;/script&gt; \$\\bad{ \| \_50% &amp; \[a\](b)"
    assert markdown in (tmp_path / "table.md").read_text()
    assert r"\$\textbackslash{}bad\{ \textbar{} 50\% \&" in (tmp_path / "table.tex").read_text()
    assert cell(name).startswith("'=")


@pytest.mark.parametrize("error", [0.1, None])
def test_one_run_gives_a_report_but_no_verdict(tmp_path, error):
    report = jd.report(made_up(tmp_path, ({"arm": "a"}, 0.1, {1: error})))
    assert "No verdict" in report.text
    assert "nan" not in report.text
