"""Reports of made-up results, whose right reading is known."""

import html
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from made_up import around, made_up
from scipy import stats

import jaxdrop as jd
from jaxdrop.analysis import notes
from jaxdrop.analysis.study import Study
from jaxdrop.store.tidy import cell


def test_tuning_reads_validation_error_only_and_pays_for_divergence(tmp_path):
    rows = [
        ({"arm": "a", "learning_rate": 0.1}, 0.2, around(0.2)),
        ({"arm": "b", "learning_rate": 0.1}, 0.2, around(0.3)),
        ({"arm": "b", "learning_rate": 0.2}, 0.3, around(0.1)),
        ({"arm": "b", "learning_rate": 0.3}, 0.1, around(0.1) | {1: None}),
    ]
    study = Study(made_up(tmp_path, *rows).stored)
    assert study.groups[1].tuned == {"learning_rate": 0.1}
    assert [c.verdict for c in study.comparisons] == ["worse"]
    assert len(Study(made_up(tmp_path, *rows, validation=False).stored).comparisons) == 3


def test_arms_are_compared_at_each_value_of_the_other_axes(tmp_path):
    results = made_up(
        tmp_path,
        ({"arm": "a", "size": 1}, 0.1, around(0.4)),
        ({"arm": "a", "size": 2}, 0.1, around(0.1)),
        ({"arm": "b", "size": 2}, 0.1, around(0.2)),
        ({"arm": "b", "size": 1}, 0.1, around(0.3)),
    )
    assert [(c.label, c.baseline, c.verdict) for c in Study(results.stored).comparisons] == [
        ("b size=2", "a size=2", "worse"),
        ("b size=1", "a size=1", "better"),
    ]


def test_arms_of_unequal_lengths_meet_in_the_order_in_which_they_were_asked_for(tmp_path):
    lengths = [("a", 2), ("b", 2), ("a", 6), ("b", 6), ("a", 4), ("b", 8)]
    rows = [({"arm": a, "epochs": n}, 0.1, around(0.1)) for a, n in lengths]
    results = made_up(tmp_path, *rows, length_axes=list(range(6)))
    assert [(c.label[-1], c.baseline[-1]) for c in Study(results.stored).comparisons] == [
        ("2", "2"),
        ("6", "6"),
        ("8", "4"),
    ]


def test_an_arm_with_another_task_gets_no_verdict(tmp_path):
    sides = {"zero": "0", "same": "0", "one": "1", "all": None}
    rows = [({"arm": arm, "positive_class": c}, 0.1, around(0.1)) for arm, c in sides.items()]
    study = Study(made_up(tmp_path, *rows).stored)
    assert [c.label for c in study.comparisons] == ["same"]
    assert "Not compared, since the baseline tells other classes apart: one, all." in notes.notes(
        study
    )
    study.data.classes[:] = ["0", "1"]
    assert len(Study(study.stored).comparisons) == 3


def test_pairs_follow_seeds_and_diverged_runs_are_shown(tmp_path):
    base, other = {1: 0.125, 2: None, 3: 0.25, 4: 0.5}, {2: 0.9, 3: 0.375, 4: 0.75, 5: 0.9}
    report = jd.report(made_up(tmp_path, ({"arm": "a"}, 0.1, base), ({"arm": "b"}, 0.1, other)))
    assert report.comparisons[0].differences == {2: 0, 3: 0.125, 4: 0.25}  # As the worst run.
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
    assert r"\$\textbackslash{}bad\{ \textbar{}  50\% \&" in (tmp_path / "table.tex").read_text()
    assert cell(name).startswith("'=")


@pytest.mark.parametrize("error", [0.1, None])
def test_one_run_gives_a_report_but_no_verdict(tmp_path, error):
    report = jd.report(made_up(tmp_path, ({"arm": "a"}, 0.1, {1: error})))
    assert "No verdict" in report.text
    assert "nan" not in report.text


def text_of(results, **options):
    return jd.report(results, figures=False, **options).text


@pytest.mark.parametrize("seeds", [[3], [1, 2], [11, 12, 13, 14, 15, 16]])
def test_a_point_with_too_few_shared_seeds_is_named_and_cannot_win(tmp_path, seeds):
    results = made_up(
        tmp_path,
        ({"arm": "a", "learning_rate": 0.1}, 0.2, around(0.2, 10)),
        ({"arm": "b", "learning_rate": 0.1}, 0.2, around(0.3, 10)),
        ({"arm": "b", "learning_rate": 0.2}, 0.01, dict.fromkeys(seeds, 0.01)),
    )
    (found,) = Study(results.stored).comparisons
    assert (found.verdict, found.difference.n) == ("worse", 10)
    assert "too few seeds to be ranked: b learning_rate=0.2" in text_of(results)


def test_points_are_ranked_on_the_seeds_that_they_share(tmp_path):
    def by_seed(offset):
        return lambda _, seed: offset + (0.3 if seed > 3 else 0.1)

    rows = [({"arm": "a", "learning_rate": 0.1}, by_seed(0), around(0.2))]
    rows += [({"arm": "a", "learning_rate": 0.2}, by_seed(0.01), around(0.2, 3))]
    assert Study(made_up(tmp_path, *rows).stored).groups[0].tuned == {"learning_rate": 0.1}


def test_equal_lengths_meet_and_superseded_ones_are_no_comparison(tmp_path):
    lengths = [("a", 3), ("b", 3), ("c", 3), ("a", 6), ("b", 6), ("c", 6), ("b", 9)]
    rows = [({"arm": arm, "epochs": n}, 0.01 * n, around(0.1 * n)) for arm, n in lengths]
    study = Study(made_up(tmp_path, *rows).stored)
    assert [(c.label, c.baseline, c.verdict) for c in study.comparisons] == [
        ("b epochs=6", "a epochs=6", "identical"),
        ("c epochs=6", "a epochs=6", "identical"),
    ]
    assert not [group for group in study.groups if group.point["epochs"] == 3]
    assert [group.label for group in study.contenders("b")] == ["b epochs=9"]
    assert (
        len(Study(made_up(tmp_path, *rows[:6], length_axes=list(range(6))).stored).comparisons) == 4
    )


def test_only_arms_of_the_baselines_task_are_ranked(tmp_path):
    rows = [({"arm": "all", "positive_class": None}, 0.2, around(0.2))]
    rows += [({"arm": "zero", "positive_class": "0"}, 0.01, around(0.01))]
    study = Study(made_up(tmp_path, *rows).stored)
    assert [group.arm for group in study.contenders()] == ["all"]
    assert "all has 20.60% test error" in text_of(jd.load_results(tmp_path))


@pytest.mark.parametrize(
    ("values", "best", "narrow"),
    [
        ([0.001, 0.01, 0.09, 0.1], 0.09, True),
        ([0.001, 0.01, 0.1], 0.001, True),
        ([0.001, 0.01, 0.1], 0.01, False),
        ([0, 1e-4, 1e-3, 1e-2], 1e-4, False),
        ([0, 0.9, 0.99], 0.9, False),
    ],
)
def test_a_choice_near_the_edge_of_its_grid_is_in_the_verdict(tmp_path, values, best, narrow):
    rows = [
        ({"arm": "b", "learning_rate": v}, 0.1 if v == best else 0.2, around(0.1)) for v in values
    ]
    results = made_up(tmp_path, ({"arm": "a", "learning_rate": 0.5}, 0.1, around(0.3)), *rows)
    (verdict,) = [line for line in text_of(results).splitlines() if "is better than" in line]
    assert ("learning_rate is too narrow for b" in verdict) == narrow
    assert "with the rate tuned for b only" in verdict
    assert (
        f"budgets differ, which favours the one that tried more: a 1, b {len(values)}"
        in text_of(results)
    )


def test_a_margin_is_named_and_remembered_for_its_metric(tmp_path):
    close = {seed: error + 0.002 * (-1) ** seed for seed, error in around(0.1).items()}
    results = made_up(tmp_path, ({"arm": "a"}, 0.1, around(0.1)), ({"arm": "b"}, 0.1, close))
    assert "untuned. The margin is 0.1 points" in text_of(results)
    assert "equivalent to a, within 2 points" in text_of(results, margin=2)
    assert "equivalent to a, within 2 points" in text_of(jd.load_results(tmp_path))
    assert Study(results.stored, metric="loss").margin is None


def test_the_comparisons_come_as_a_table_in_python_and_beside_the_report(tmp_path):
    a, b = around(0.1), {seed: 0.1 + 0.002 * seed**2 for seed in range(1, 6)}
    report = jd.report(
        made_up(tmp_path, ({"arm": "a"}, 0.1, a), ({"arm": "b"}, 0.1, b)), margin=9, figures=False
    )
    pd.testing.assert_frame_equal(report.to_dataframe(), pd.read_csv(tmp_path / "comparisons.csv"))
    (row,), differences = (
        report.to_dataframe().itertuples(),
        np.subtract([*b.values()], [*a.values()]),
    )
    assert (row.arm, row.baseline, row.verdict) == ("b", "a", "equivalent")
    assert row.p_value == pytest.approx(stats.ttest_1samp(differences, 0).pvalue, rel=1e-4)
    within = stats.ttest_1samp(differences, 0.09, alternative="less").pvalue
    assert row.p_equivalent == pytest.approx(within, rel=1e-4)


def test_one_arm_with_an_axis_is_told_which_arms_to_write_and_gets_short_numbers(tmp_path):
    points = jd.grid(arm="default", hidden_keep=[0.5, 1.0], learning_rate=[0.1 + 0.2, 0.9])
    report = jd.report(made_up(tmp_path, *((point, 0.1, around(0.1)) for point in points)))
    assert "--arm=a:hidden_keep=0.5 --arm=b:hidden_keep=1.0" in report.text
    assert "0.30000" not in (tmp_path / "table.tex").read_text()
    assert (tmp_path / "figures/by_learning_rate.png").exists()
    assert "best on validation data: default at hidden keep 0.5" in report.path.read_text()


def test_a_notebook_shows_the_whole_page_in_a_frame(tmp_path):
    rows = [({"arm": arm}, 0.1, around(0.1)) for arm in ("a", 'b"><script>')]
    report = jd.report(made_up(tmp_path, *rows), figures=False)
    frame = ElementTree.fromstring(report._repr_html_().replace("\n", "&#10;"))
    assert (frame.tag, frame.get("srcdoc")) == ("iframe", report.path.read_text("utf-8"))
