"""A user's trick and metric from the command, and the example tricks against their equations."""

import json
import runpy
import subprocess
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import toy
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import jaxdrop as jd
from experiments.tricks import average, centralise, confidence, curriculum, cutout
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import parse

pytestmark = pytest.mark.usefixtures("no_figures", "reused_programs")
ROOT, KEY = Path(__file__).parents[1], jax.random.key(0)
SMALL = [
    "run",
    "--model=softmax",
    "--epochs=2",
    "--batch_size=full",
    "--num_seeds=2",
    "--workdir=w",
]
HEAD = "import dataclasses\nimport jax, jax.numpy as jnp\nimport jaxdrop as jd\n"
MINE = """
def noisy(recipe, *, level=0.5):
    return dataclasses.replace(recipe, noise=jd.bernoulli(level))

def masked(recipe, *, data, steps, learning_rate, times=1, kind="a..b", on=False, each=(0.5, 1.0)):
    return dataclasses.replace(recipe, optimizer=jd.freeze_dropped(recipe.optimizer))

hits = jd.Metric(function=lambda y, t: y.argmax(1) == t, higher_is_better=True, unit="%")
"""


@pytest.fixture
def mine(command):
    Path("mine.py").write_text(HEAD + MINE)
    return Path("mine.py")


def test_a_built_in_trick_written_as_a_users_gives_the_same_numbers_and_predicts(command, mine):
    arms = ["--arm=ours:keep=0.6,0.8", "--arm=mine:trick=mine.py:noisy:level=0.6,0.8"]
    assert command(*SMALL, *arms)[0] == 0
    results = jd.load_results("w")
    run = results.run(level=0.6, seed=2)
    assert_array_equal(run.predictions, results.run(keep=0.6, seed=2).predictions)
    assert not np.allclose(run.predictions, results.run(level=0.8, seed=2).predictions, atol=1e-3)
    np.save("x.npy", np.ones((2, 64)))
    predict = ["predict", "w", "--input=x.npy", "--output=y.csv", "--arm=mine"]
    assert "add --trick=FILE.py:NAME" in command(*predict)[1]
    assert command(*predict, "--trick=w/source/mine.py:noisy")[0] == 0
    mine.write_text(HEAD + MINE.replace("bernoulli(level)", "gaussian(level)"))
    assert "another model" in command(*predict, "--trick=mine.py:noisy")[1]
    status, output = command(*SMALL, *arms, "--num_seeds=3")
    assert status == 2, output
    assert "cannot be compared" in output


def test_defaults_give_types_floats_share_a_program_and_the_fast_path_comes_afterwards(
    mine, digits
):
    flags = ["--hidden=8", "--noise=fixed_count", "--mask_per=batch"]
    arguments = sweep_arguments(
        parse("run", [*flags, "--arm=a:trick=mine.py:masked:times=3:on=true:each=0.1/1,0.2/1"])
    )
    point = arguments["points"][1]
    assert [point[k] for k in ("times", "kind", "on", "each")] == [3, "a..b", True, [0.2, 1.0]]
    (family,) = toy.plan(
        None,
        arguments["points"],
        build=arguments["build"],
        dataset=digits,
        static=arguments["static"],
    ).jobs
    assert family.recipe_for(digits, family.traced).step is jd.submatrix_step


def test_a_search_with_ones_own_trick_and_metric_reports_and_replays_without_the_file(
    command, mine, monkeypatch
):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@b.invalid"]
    for arguments in (["init"], ["commit", "--allow-empty", "-m", "a"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    arms = [
        "--arm=a:learning_rate=0.1",
        "--arm=b:learning_rate=0.1:trick=mine.py:noisy:level=0.3..1",
    ]
    status, output = command(
        *SMALL, *arms, "--trials=4", "--weight_decay=0", "--metric=mine.py:hits"
    )
    assert status == 0, output
    assert "trick=mine.py:noisy" in output
    table = pd.read_csv("w/results.csv")
    assert_allclose(table["test_hits"], 1 - table["test_error"], atol=1e-6)
    best = table.query("arm == 'b' and epoch == 2").sort_values(
        ["validation_hits", "validation_loss"], ascending=[False, True]
    )
    plain = table.query("arm == 'a' and epoch == 2")["test_hits"].mean()
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert json.loads(Path("w/manifest.json").read_text())["git"] == [
        {"commit": head, "changed": True}
    ]
    mine.unlink()
    assert command("report", "w", "--metric=mine.py:hits")[0] == 0
    expected = best.groupby("seed")["test_hits"].first().mean() - plain
    assert_allclose(pd.read_csv("w/comparisons.csv")["mean"], expected, atol=1e-6)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert command("run", "--flagfile=../w/flags.txt", "--workdir=again")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("again/results.csv"), table)


def test_a_python_study_keeps_the_file_of_its_build(tmp_path):
    toy.sweep(tmp_path)
    assert (tmp_path / "source/toy.py").read_bytes() == Path(toy.__file__).read_bytes()


NOISE = "    return dataclasses.replace(recipe, noise=jd.Noise(sample=f, mean=lambda s: (1.0,)))"


@pytest.mark.parametrize(
    ("source", "settings", "said"),
    [
        ("def tt(recipe): return recipe", "", "Did you mean tt"),
        ("def t(recipe):\n    return recip", "", "line 5, raised NameError"),
        ("def t(recipe):\n    recipe.noise", "", "line 4: t returned nothing"),
        ("def t(recipe, *, a=0.5):\n    if a > 0: return recipe", "", "line 5, raised Tracer"),
        (
            f"def t(recipe, *, a=0.5):\n    f = lambda *_: (float(a),)\n{NOISE}",
            "",
            "line 5, raised Conc",
        ),
        (
            f"def t(recipe):\n    f = lambda *_: jd.bernoulli(2)\n{NOISE}",
            "",
            "line 5, raised InputError: keep is 2",
        ),
        ("def t(recipe, *, width=0.5): return recipe", ":widht=1", "Did you mean width"),
        ("def t(recipe, *, width=0.5): return recipe", ":sigma=1", "Its own code has width."),
        ("def t(recipe, *, width=1): return recipe", ":width=0.5", "as its default is one"),
        (
            "def t(recipe, *, momentum=0.99): return recipe",
            "",
            "'momentum', but that name is taken",
        ),
        ("def t(recipe, *, width): return recipe", "", "'width' no default"),
        (
            "def t(r): return dataclasses.replace(r, objective=lambda *_: 1.0)",
            "",
            "(one number, buffers)",
        ),
        (
            "def t(r): return dataclasses.replace(r, transform=lambda k, b: b[0])",
            "",
            "(x, targets)",
        ),
        (
            "def t(r): return dataclasses.replace(r, transform=lambda b: b)",
            "",
            "bad.py returned cannot be used",
        ),
        ("def t(recipe) return", "", "SyntaxError"),
    ],
)
def test_a_mistake_in_a_trick_is_shown_at_its_line_with_its_cause(command, source, settings, said):
    Path("bad.py").write_text(f"{HEAD}{source}\n")
    status, output = command(*SMALL, f"--arm=a:trick=bad.py:t{settings}")
    assert status == 2, output
    assert said in output
    assert not Path("w").exists()


X, LABELS = toy.data().train
PLAIN = jd.Recipe(
    model=jd.softmax(4, 3, init=jax.nn.initializers.normal(1)), optimizer=optax.sgd(1.0)
)


def one_step(recipe):
    """The kernel before and after, and the state after."""
    start = jd.init_state(KEY, recipe)
    end = jax.jit(jd.train_step)(start, recipe, (X, LABELS))[0]
    return *(np.asarray(s.params["layer_0"]["kernel"], float) for s in (start, end)), end


def gradient(w, entropy_weight=0.0):
    p = softmax(X @ w, axis=1)
    of_entropy = -p * (np.log(p) - (p * np.log(p)).sum(axis=1, keepdims=True))
    return X.T @ (p - np.eye(3)[LABELS] - entropy_weight * of_entropy) / len(X)


def test_the_confidence_penalty_subtracts_the_entropy():
    w, after, _ = one_step(confidence.confidence_penalty(PLAIN, beta=0.7))
    assert_allclose(after, w - gradient(w, 0.7), atol=1e-5)


def test_centralisation_takes_each_units_mean_out_of_its_gradient():
    w, after, _ = one_step(centralise.centralise(PLAIN))
    assert_allclose(after, w - gradient(w) + gradient(w).mean(axis=0), atol=1e-5)


def test_the_average_is_what_a_sweep_scores_saves_and_predicts_with():
    def build(data, decay):
        return average.average(PLAIN, decay=decay)

    w, after, _ = one_step(PLAIN)
    run = jd.sweep(build, [{"decay": 0.9}], toy.data(), seeds=[0], epochs=1).run()
    assert_allclose(run.params["layer_0"]["kernel"], 0.9 * w + 0.1 * after, atol=1e-5)
    x, (b, kernel) = toy.data().test.x, jax.tree.leaves(run.params)
    answer = jd.load_classifier(run, build).predict(x + toy.data().preprocessing.offset)
    for found in (run.predictions, answer.probabilities):
        assert_allclose(found, softmax(x @ kernel + b, axis=1), atol=1e-5)


@pytest.mark.parametrize("step", [0, 10, 100])
def test_the_curriculums_keep_falls_exponentially(step):
    noise = curriculum.curriculum(PLAIN, keep=[0.6], steps=100).noise(step)
    (mask,) = noise.sample(KEY, [jd.Site(name="a", shape=(200,))], 200)
    assert np.mean(mask != 0) == pytest.approx(0.6 + 0.4 * np.exp(-step / 10), abs=0.01)


def test_cutout_zeroes_one_square_around_a_uniform_pixel(digits):
    transform = cutout.cutout(PLAIN, data=digits).transform
    holes = (
        np.asarray(jax.jit(transform)(KEY, (np.ones((4000, 64)), None))[0]).reshape(-1, 8, 8) == 0
    )
    assert_array_equal(holes, holes.any(axis=2)[:, :, None] & holes.any(axis=1)[:, None, :])
    reach = np.array([2, 3, 3, 3, 3, 3, 3, 2]) / 8
    assert_allclose(holes.mean(axis=0), np.outer(reach, reach), atol=0.02)


def test_the_example_tricks_all_run_from_the_command(command):
    names = {"average": "average", "centralise": "centralise", "confidence": "confidence_penalty"}
    names |= {"curriculum": "curriculum", "cutout": "cutout"}
    arms = [
        f"--arm={file}:trick={ROOT}/experiments/tricks/{file}.py:{name}"
        for file, name in names.items()
    ]
    status, output = command(*SMALL, "--keep=0.8", "--arm=dropout", *arms)
    assert status == 0, output
    assert pd.read_csv("w/results.csv").query("epoch == 2")["test_loss"].nunique() == 12


def test_fine_tuning_leaves_the_frozen_layer_as_it_was_given(command):
    found = runpy.run_path(str(ROOT / "experiments/examples/fine_tune.py"))
    ensembles = {
        arm: jd.load_ensemble(found["results"], found["build"], arm=arm, seed=1)
        for arm in ("whole", "frozen")
    }
    for arm, ensemble in ensembles.items():
        (run,) = ensemble.runs
        assert np.array_equal(run.params["body"]["kernel"], found["given"]["body"]["kernel"]) == (
            arm == "frozen"
        )
        assert run.history["test_error"][-1] < 0.2


def test_a_replay_gives_each_command_the_version_of_the_file_that_it_ran(command, mine):
    assert command(*SMALL, "--arm=a:trick=mine.py:noisy")[0] == 0
    mine.write_text(HEAD + MINE.replace("bernoulli(level)", "gaussian(level)") + "other = noisy\n")
    assert command(*SMALL, "--arm=b:trick=mine.py:other")[0] == 0
    assert command("run", "--flagfile=w/flags.txt", "--workdir=again")[0] == 0
    assert Path("again/results.csv").read_text() == Path("w/results.csv").read_text()
    assert pd.read_csv("w/results.csv")["test_loss"].nunique() == 8

    mine.rename("not_mine.py")
    replay = ["run", "--flagfile=w/flags.txt", "--workdir=again", "--arm=c:trick=not_mine.py:other"]
    assert command(*replay)[0] == 0


def test_a_range_that_the_trick_discards_is_refused(command):
    Path("t.py").write_text(
        f"{HEAD}def t(r, *, weight_decay): return dataclasses.replace(r, "
        "optimizer=jd.momentum(0.1, weight_decay=weight_decay))"
    )
    status, output = command(*SMALL, "--trials=8", "--arm=a", "--arm=b:trick=t.py:t")
    assert status == 2, output
    assert "would discard learning_rate" in output


def test_a_range_that_a_build_ignores_is_named_in_the_verdict():
    points = [{"arm": "a", "idle": 1.0}, {"arm": "b", "idle": jd.between(0.1, 1)}]
    with pytest.warns(jd.JaxdropWarning, match="does not use"):
        results = jd.sweep(
            lambda data, idle: toy.build(data), points, toy.data(), seeds=2, epochs=1, trials=4
        )
    assert "But the search of b over idle had no effect" in jd.report(results).text
