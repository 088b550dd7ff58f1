"""One verdict over several data sets."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import toy
from made_up import around, made_up
from numpy.testing import assert_allclose
from scipy import stats

import jaxdrop as jd

GUESS = 0.6


def study(folder, number, **errors):
    (folder / str(number)).mkdir()
    rows = [({"arm": arm}, 0.1, around(error)) for arm, error in errors.items()]
    results = made_up(folder / str(number), *rows, trivial={"1": {"test_error": GUESS}})
    unique = dict.fromkeys(("name", "checksum", "raw_checksum"), f"set{number}")
    results.stored.name = f"set{number}"
    results.stored.manifest.data = dataclasses.replace(results.stored.manifest.data, **unique)
    return results


def test_the_pooled_effect_is_a_t_interval_of_log_ratios_with_holm(tmp_path):
    a, b = np.array([0.1, 0.2, 0.4, 0.05]), np.array([0.08, 0.21, 0.3, 0.01])
    studies = [
        study(tmp_path, k, a=a[k], b=b[k], **({"c": 1.1 * a[k]} if k else {})) for k in range(4)
    ]
    report, folder = jd.pool(studies, output=tmp_path / "pooled"), tmp_path / "pooled"
    r = np.log((1.03 * b + 0.05 * GUESS) / (1.03 * a + 0.05 * GUESS))
    found, test = report.comparisons[0], stats.ttest_1samp(r, 0)
    ends = test.confidence_interval()
    assert_allclose([found.difference.low, found.difference.high], ends, rtol=1e-4)
    assert found.p_value == pytest.approx(test.pvalue, rel=1e-4)  # The larger of two.
    for expected in (
        "Any gain is under {:.1%}, and any loss is under {:.1%}".format(*abs(np.expm1(ends))),
        "More data sets would narrow that",
        "c is not compared on set0",
    ):
        assert expected in report.text
    assert report.to_dataframe()["pairs"].tolist() == [4, 3]
    assert {c.verdict for c in jd.pool(studies[1:3], figures=False).comparisons} == {"none"}

    rows = [line.split(" | ") for line in (folder / "table.md").read_text().splitlines()[2:]]
    assert [(row[0], *row[3:6]) for row in rows] == [
        ("| b", "3", "1", "4"),
        ("| a", "", "", ""),
        ("| c", "0", "3", "3"),
    ]
    scores = pd.read_csv(folder / "by_dataset.csv").query("arm == 'b'")
    assert_allclose(scores[["mean", "trivial", "effect"]].T, [1.03 * b, [GUESS] * 4, r], rtol=1e-4)
    by_dataset = (folder / "by_dataset.tex").read_text()
    assert r"Set2 & error (\%) & 41.20 & {\bfseries\boldmath 30.90} & 45.32" in by_dataset
    assert r"Set1 & error (\%) & 20.60 & 21.63" in by_dataset  # The baseline is never bold.
    pair = pd.read_csv(folder / "pairs.csv").query("arm == 'b' and baseline == 'c'")
    against_c = np.log((1.03 * b + 0.05 * GUESS) / (1.133 * a + 0.05 * GUESS))[1:]
    assert_allclose(pair[["pairs", "mean"]], [[3, against_c.mean()]], rtol=1e-4)
    to_baseline = pd.read_csv(folder / "pairs.csv").query("baseline == 'a'")
    assert_allclose(to_baseline["p_value"], [c.p_value for c in report.comparisons], rtol=1e-3)
    assert {"forest.pdf", "leaderboard.pdf"} < {path.name for path in folder.glob("figures/*")}


def test_the_pooled_interval_covers_effects_that_vary(rng, tmp_path):
    def ratios(count):
        return np.exp(rng.normal(-0.1, 0.2, count) + rng.normal(0, rng.uniform(0.01, 0.1, count)))

    def effects(ratios):
        return np.log((0.103 * ratios + 0.05 * GUESS) / (0.103 + 0.05 * GUESS))

    def pooled(ratios):
        for results, ratio in zip(studies, ratios, strict=True):
            for base, run in zip(results.runs[:5], results.runs[5:], strict=True):
                run.history["test_error"] = ratio * base.history["test_error"]
        return jd.pool(studies, figures=False).comparisons[0].difference

    studies = [study(tmp_path, k, a=0.1, b=0.1) for k in range(4)]
    truth, means = effects(ratios(200_000)).mean(), [pooled(ratios(4)) for _ in range(150)]
    assert 0.9 < np.mean([mean.low < truth < mean.high for mean in means]) < 0.99


def test_a_metric_that_can_be_negative_is_refused(tmp_path):
    with pytest.raises(jd.InputError, match=r"set0.*can be negative"):
        jd.pool([study(tmp_path, 0, a=0.1, b=-0.1)])


def test_unequal_meanings_and_budgets_are_refused(tmp_path):
    studies = [study(tmp_path, k, a=0.1, b=0.2) for k in range(3)]
    grid = [(arm, rate) for arm in "ab" for rate in (0.1, 0.2)]
    rows = [({"arm": arm, "learning_rate": rate}, rate, around(0.1)) for arm, rate in grid]
    with pytest.raises(jd.InputError, match=r"a budget of 1 settings on .* but one of 2"):
        jd.pool([*studies, made_up(tmp_path, *rows)], figures=False)
    studies[1].stored.manifest.settings[1]["mixup"] = 0.2
    with pytest.raises(jd.InputError, match=r"'b' has mixup=none.* but 0.2"):
        jd.pool(studies, figures=False)


@pytest.mark.parametrize(
    "changed",
    [
        lambda table: table.sample(frac=1, random_state=0),
        lambda table: table.assign(label=np.where(table["label"], "no", "yes")),
        lambda table: table[["b", "label", "a"]][20:],
    ],
)
def test_one_table_in_another_form_is_not_another_data_set(rng, changed):
    table = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"]).assign(
        label=np.arange(200) % 2
    )
    data = {"one": jd.load_dataset(table), "other": jd.load_dataset(changed(table))}
    with pytest.raises(jd.InputError, match="one and other hold the same data"):
        toy.plan(None, dataset=data)
