"""Each seed's own search: its draws, its choice, its folder and its report."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy
from made_up import around, made_up
from numpy.testing import assert_allclose
from scipy import stats

import jaxdrop as jd
from jaxdrop.analysis.study import Study
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import parse
from jaxdrop.store.ranges import drawn

RATE, KEEP = jd.between(0.001, 1, scale="log"), jd.between(0.4, 1)
ARMS = [
    {"arm": "plain", "keep": 1.0, "learning_rate": RATE},
    {"arm": "noisy", "keep": KEEP, "learning_rate": RATE},
]
SMALL = ["--model=softmax", "--epochs=2", "--batch_size=full", "--num_seeds=2"]


def search(workdir, points=ARMS, **options):
    return jd.sweep(
        toy.build,
        points,
        toy.data(),
        workdir=workdir,
        **{"seeds": 3, "epochs": 2, "trials": 8} | options,
    )


def best_by_hand(results, metric="error"):
    last = (
        results.to_dataframe()
        .query("epoch == epochs")
        .sort_values([f"validation_{metric}", "validation_loss", "trial"])
    )
    return last.groupby(["arm", "seed"])["trial"].first().to_dict()


def chosen(results):
    rows = results.to_dataframe().query("chosen")
    return rows.set_index(["arm", "seed"])["trial"].to_dict()


def with_weights(results):
    def has_weights(run):
        try:
            return bool(run.params)
        except jd.InputError as error:
            assert "each seed's best trial" in str(error)
            return False

    return [
        (run.settings["arm"], run.seed, run.settings["trial"])
        for run in results.runs
        if has_weights(run)
    ]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return search(tmp_path_factory.mktemp("search"))


def test_draws_are_a_shifted_sobol_sequence_on_each_scale():
    point = {
        "momentum": jd.between(0.5, 0.99, scale="log1m"),
        "learning_rate": RATE,
        "keep": [1.0, KEEP],
    }
    table = pd.DataFrame([drawn(point | {"trial": t}, seed=7) for t in range(1, 33)])
    shares = [
        np.log(table["learning_rate"] / 0.001) / np.log(1000),
        (table["keep"].str[1] - 0.4) / 0.6,
    ]
    shares.append(np.log((1 - table["momentum"]) / 0.5) / np.log(0.02))
    sobol = stats.qmc.Sobol(4, scramble=False).random(32)
    for share, dimension in zip(shares, (0, 2, 3), strict=True):
        assert_allclose((share - share[0] + 1e-4) % 1 - 1e-4, sobol[:, dimension], atol=1e-5)
    firsts = [np.log(drawn(point | {"trial": 1}, seed)["learning_rate"]) for seed in range(300)]
    assert stats.kstest(firsts, stats.uniform(np.log(0.001), np.log(1000)).cdf).pvalue > 0.01
    assert (
        drawn({"learning_rate": RATE, "trial": 5}, 7)["learning_rate"] == table["learning_rate"][4]
    )


@pytest.mark.parametrize(("arm", "seed", "trial"), [("noisy", 2, 5), ("plain", 3, 8)])
def test_a_trial_gives_what_its_recorded_values_give_as_fixed_settings(results, arm, seed, trial):
    row = (
        pd.read_csv(results.workdir / "results.csv")
        .set_index(["arm", "seed", "trial", "epoch"])
        .loc[arm, seed, trial, 2]
    )
    fixed = jd.sweep(
        toy.build, [row[["keep", "learning_rate"]].to_dict()], toy.data(), seeds=[seed], epochs=2
    ).run()
    assert_allclose(
        results.run(arm=arm, seed=seed, trial=trial).predictions, fixed.predictions, atol=1e-5
    )
    assert not np.allclose(
        results.run(arm=arm, seed=seed, trial=1).predictions, fixed.predictions, atol=1e-3
    )


def test_each_seed_takes_its_best_trial_and_only_that_keeps_its_weights(results):
    best = best_by_hand(results)
    assert chosen(results) == best
    assert sorted(with_weights(results)) == sorted((*key, trial) for key, trial in best.items())
    runs = [results.run(arm="noisy", seed=seed, trial=best["noisy", seed]) for seed in (1, 2, 3)]
    answer = jd.load_ensemble(results, toy.build, arm="noisy").predict(
        toy.data().test.x + toy.data().preprocessing.offset
    )
    assert_allclose(
        answer.probabilities, np.mean([run.predictions for run in runs], axis=0), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:.*trials are few:jaxdrop.errors.JaxdropWarning")
def test_more_trials_and_seeds_train_only_what_is_new_and_equal_one_larger_search(
    results, tmp_path
):
    search(tmp_path, trials=3, seeds=2)
    rows = []
    grown = search(tmp_path, callback=rows.extend, max_parallel=12)
    assert len({(row["arm"], row["seed"], row["trial"]) for row in rows}) == 48 - 12
    tables = (
        r.to_dataframe().sort_values(["arm", "trial", "seed", "epoch"], ignore_index=True)
        for r in (grown, results)
    )
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    assert sorted(with_weights(grown)) == sorted(with_weights(results))


def test_shards_and_a_folder_without_chunks_agree_with_the_whole(results, tmp_path):
    for share in (1, 2):
        search(tmp_path / "shards", shard=(share, 2))
    assert chosen(jd.load_results(tmp_path / "shards")) == chosen(results)
    bare = shutil.copytree(
        results.workdir, tmp_path / "bare", ignore=lambda *_: ["chunks", "chosen"]
    )
    pd.testing.assert_frame_equal(jd.load_results(bare).to_dataframe(), results.to_dataframe())


def test_a_search_with_folds_groups_and_the_best_epoch(rng):
    x = rng.normal(size=(90, 4))
    data = jd.Dataset.from_arrays(x, x[:, :3].argmax(1), groups=np.arange(90) // 3, folds=4)
    found = jd.sweep(toy.build, ARMS, data, trials=8, epochs=3, select="best", metric="loss")
    table = found.to_dataframe()
    assert (table["seed"].max(), set(table["fold"])) == (12, {0, 1, 2, 3})
    best = table.loc[table.groupby(["arm", "seed"])["validation_loss"].idxmin()]
    assert chosen(found) == best.set_index(["arm", "seed"])["trial"].to_dict()
    assert sorted(with_weights(found)) == sorted(
        best[["arm", "seed", "trial"]].itertuples(index=False, name=None)
    )
    assert jd.report(found, figures=False).comparisons[0].covers == "examples"


def trials_of(arm, ranges, count, score, test=lambda trial: around(0.2, 6)):
    return [({"arm": arm, **ranges, "trial": t}, score, test(t)) for t in range(1, count + 1)]


def near_a_tenth(settings, _):
    return abs(np.log10(settings["learning_rate"]) + 1) / 10


def test_budgets_are_made_equal_and_diverged_trials_lose_but_are_shown(tmp_path):
    def test(trial):
        return (
            dict.fromkeys(range(1, 7))
            if trial == 4
            else around(0.01 if trial > 4 else 0.3, 6) | {6: None}
        )

    rows = trials_of("a", {"learning_rate": RATE}, 4, near_a_tenth)
    rows += trials_of("b", {"learning_rate": RATE}, 8, lambda s, _: 1 / s["trial"], test)
    report = jd.report(made_up(tmp_path, *rows, searched=True), figures=False)
    (found,) = report.comparisons
    assert (found.verdict, found.difference.n, found.diverged) == ("worse", 6, (1, 0))
    for expected in ("with 4 trials each", "later trials of b are left out", "38%"):
        assert expected in report.text
    assert [line.split()[1] for line in report.text.splitlines()[-3:]] == ["1", "2", "4"]


@pytest.mark.parametrize(
    ("name", "searched", "sign", "said"),
    [
        (
            "learning_rate",
            RATE,
            -1,
            "But the range of learning_rate is too narrow for b, which does best at its top",
        ),
        ("hidden_keep", KEEP, 1, "hidden_keep is too narrow for b, which does best at its bottom"),
        ("hidden_keep", KEEP, -1, "prefers hidden_keep off"),
        ("weight_decay", RATE, 1, "prefers weight_decay off"),
    ],
)
def test_choices_that_crowd_an_end_are_too_narrow_unless_that_end_is_off(
    tmp_path, name, searched, sign, said
):
    rows = trials_of("a", {"learning_rate": RATE}, 8, near_a_tenth)
    rows += trials_of("b", {name: searched}, 8, lambda settings, _: 0.5 + sign * settings[name] / 9)
    text = jd.report(made_up(tmp_path, *rows, searched=True), figures=False).text
    assert said in text
    assert text.count("too narrow for") == ("narrow" in said)


def test_the_command_searches_by_default_and_its_typical_choice_can_be_pasted(command):
    arms = ["--arm=fixed:learning_rate=0.1:weight_decay=0", "--arm=it's:keep=0.5..1:weight_decay=0"]
    status, output = command("run", *SMALL, *arms, "--trials=8")
    assert status == 0, output
    (folder,) = Path("runs").iterdir()
    assert pd.read_csv(folder / "results.csv").groupby("arm")["trial"].max().tolist() == [1, 8]
    assert "with 8 trials against 1" in output
    assert {"budget.png", "trials.pdf"} <= {path.name for path in (folder / "figures").iterdir()}
    (flag,) = shlex.split(output.partition("not itself tested: ")[2].splitlines()[0])
    (point,) = sweep_arguments(parse("run", [*SMALL, flag]))["points"]
    rates = [
        run.settings["learning_rate"]
        for run in Study(jd.load_results(folder).stored).groups[1].runs
    ]
    assert point["learning_rate"] == pytest.approx(np.median(rates), rel=0.01)
    assert "20, with 2 left" in command("run", *SMALL, *arms, "--trials=9", "--dry_run")[1]
    changed = command(
        "run", *SMALL, *arms, "--trials=8", "--learning_rate=0.01..1", f"--workdir={folder}"
    )
    assert (changed[0]) == (2)
    assert "then 0.01..1.0@log" in changed[1]


def test_deleted_weights_of_a_chosen_trial_are_named_and_redone(results, tmp_path):
    folder = shutil.copytree(results.workdir, tmp_path / "a")
    before = toy.contents(folder)
    (gone := sorted(folder.glob("chosen/*"))[0]).unlink()
    with pytest.warns(jd.JaxdropWarning, match=gone.name):
        search(folder)
    assert toy.contents(folder) == before


def test_a_search_that_was_made_longer_has_the_bits_of_an_unbroken_one(results, tmp_path):
    search(tmp_path, epochs=1)
    longer = search(tmp_path).to_dataframe().query("epochs == 2").reset_index(drop=True)
    pd.testing.assert_frame_equal(longer, results.to_dataframe(), check_exact=True)


def test_what_is_searched_follows_from_what_is_set():
    def searched(*flags):
        arguments = sweep_arguments(parse("run", ["--trials=16", *flags]))
        assert len(arguments["seeds"]) == (12 if "--folds=4" in flags else 10)
        return {k: v for k, v in arguments["points"][0].items() if isinstance(v, dict)}

    usual = searched()
    assert usual["input_keep"] == jd.between(0.7, 0.998, scale="log1m")
    assert usual["hidden_keep"] == jd.between(0.4, 0.995, scale="log1m")
    assert searched("--keep=1", "--folds=4").keys() == {"learning_rate", "weight_decay"}
    assert searched("--noise=fixed_count", "--arm=a:weight_decay=0").keys() == {"learning_rate"}
    assert searched("--momentum=0.5..0.99")["momentum"]["scale"] == "log1m"
    assert (
        searched("--optimizer=adamw")["weight_decay"]["between"] > usual["weight_decay"]["between"]
    )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--learning_rate=0.1..1", "needs a budget"),
        ("--trials=16 --learning_rate=0.1..0.1", "empty"),
        ("--trials=16 --keep=0.9..0.5", "reversed"),
        ("--trials=16 --mixup=0..inf", "0 or more"),
        ("--trials=16 --weight_decay=0..0.1", "cannot touch zero"),
        ("--trials=16 --keep=0.5..1@log1m", "cannot touch 1"),
        ("--trials=16 --keep=0.5..1@lin", "Did you mean linear"),
        ("--trials=16 --keep=0.5..1.5", "at most 1"),
        ("--trials=16 --hidden=8..64", "changes shapes"),
        ("--trials=16 --noise=fixed_count --keep=0.5..1", "changes shapes"),
        ("--trials=16 --novalidation", "validation data"),
        ("--trials=0", "positive"),
        ("--trials=999999999", "past the limit"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_compiled(command, compilations, flags, said):
    status, output = command("run", *flags.split())
    assert status == 2, output
    assert said in output
    assert not (compilations or list(Path().iterdir()))


def test_trial_is_reserved_only_in_a_search_and_few_trials_are_warned_of(tmp_path):
    def build(data, trial, fold):
        return toy.build(data)

    assert len(toy.plan(None, jd.grid(trial=[1, 2], fold=1), build=build).jobs) == 2
    with pytest.raises(jd.InputError, match="trial is a column"):
        toy.plan(None, jd.grid(trial=1, fold=RATE), build=build, trials=4)
    with pytest.warns(jd.JaxdropWarning, match="7 trials are few for searching 2"):
        assert len(toy.plan(None, ARMS, trials=7).jobs) == 1


def test_a_search_joins_a_plain_folder_but_keeps_its_metric(tmp_path):
    jd.sweep(
        toy.build,
        [{"arm": "fixed", "keep": 1.0, "learning_rate": 0.1}],
        toy.data(),
        seeds=3,
        epochs=2,
        workdir=tmp_path,
    )
    assert chosen(search(tmp_path)).keys() == {
        (a, s) for a in ("fixed", "plain", "noisy") for s in (1, 2, 3)
    }
    with pytest.raises(jd.InputError, match="weights by error, not loss"):
        search(tmp_path, trials=9, metric="loss")


def test_an_abandoned_increase_leaves_the_finished_search_usable(results, tmp_path):
    def stop(_):
        raise KeyboardInterrupt

    shutil.copytree(results.workdir, tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        search(tmp_path / "a", trials=16, callback=stop)
    stopped = jd.load_results(tmp_path / "a")
    assert chosen(stopped) == chosen(results)
    assert len(jd.load_ensemble(stopped, toy.build).runs) == 3


def test_tuned_rivals_of_a_search_get_one_budget_and_may_lack_the_range(tmp_path):
    rows = trials_of("a", {"size": 1, "weight_decay": RATE}, 8, 0.2)
    rows += trials_of("a", {"size": 2, "weight_decay": RATE}, 2, 0.2)
    rows += [
        ({"arm": "a", "size": 3, "weight_decay": 0.0}, lambda _, seed: 0.1 * seed, around(0.2, 6))
    ]
    results = made_up(tmp_path, *rows, searched=True)
    assert (
        "with 2 trials and" in jd.report(results, tune=["size", "weight_decay"], figures=False).text
    )
