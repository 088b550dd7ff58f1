"""Several numbers, several labels and tokens, against float64 NumPy and scikit-learn."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import special
from sklearn.linear_model import LinearRegression, LogisticRegression

import jaxdrop as jd
from jaxdrop.analysis.statistics import over_seeds_and_examples
from jaxdrop.analysis.study import Study

pytestmark = pytest.mark.usefixtures("no_figures")

KEY = jax.random.key(0)
IDS = 5


def table_model(classes=IDS):
    """Logits `[batch, length, classes]` that are the row of a table for each id."""
    return jd.Model(
        init=lambda key: {"table": jax.random.normal(key, (IDS, classes))},
        apply=lambda params, x, masks=None: jnp.take(params["table"], x.astype(int), axis=0),
    )


def sentences(rng, rows, length=6):
    x = rng.integers(0, IDS, (rows, length))
    y = np.where(rng.random(x.shape) < 0.7, (x + 1) % IDS, rng.integers(0, IDS, x.shape))
    return x, np.where(np.arange(length) < rng.integers(0, length + 1, (rows, 1)), y, -1)


def token_losses(table, x, y):
    log_p = special.log_softmax(np.float64(table), axis=1)
    return np.where(y >= 0, -log_p[x, y], 0)


def gradient(recipe, batch):
    recipe = dataclasses.replace(recipe, optimizer=optax.sgd(1.0))
    state = jd.init_state(KEY, recipe)
    after, metrics = jax.jit(jd.train_step)(state, recipe, batch)
    return state, metrics["loss"], jax.tree.map(np.subtract, state.params, after.params)


def linear_recipe(task, **options):
    model = jd.softmax(4, 3, init=jax.nn.initializers.normal(1.0))
    return jd.Recipe(model=model, optimizer=optax.sgd(1.0), task=task, **options)


def test_several_numbers_have_the_mean_squared_loss(rng):
    x, y = np.float32(rng.normal(size=(9, 4))), np.float32(rng.normal(size=(9, 3)))
    state, loss, grads = gradient(recipe := linear_recipe("regression"), (x, y))
    errors = np.float64(x) @ np.float64(state.params["layer_0"]["kernel"]) - y
    np.testing.assert_allclose(grads["layer_0"]["kernel"], x.T @ errors / 27, atol=1e-6)
    found, square = jd.evaluate(state, recipe, (x, y)), np.mean(errors**2)
    np.testing.assert_allclose([loss, found["loss"]], square / 2, rtol=1e-5)
    np.testing.assert_allclose(found["rmse"], np.sqrt(square), rtol=1e-5)
    np.testing.assert_allclose(jd.predict(state, recipe, x), errors + y, atol=1e-5)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_several_labels_have_the_mean_logistic_loss(rng, smoothing):
    x, y = np.float32(rng.normal(size=(9, 4))), rng.integers(0, 2, (9, 3))
    recipe = linear_recipe("multilabel", objective=jd.label_smoothing(smoothing))
    state, loss, grads = gradient(recipe, (x, y))
    p = special.expit(np.float64(x) @ np.float64(state.params["layer_0"]["kernel"]))
    soft = (1 - smoothing) * y + smoothing / 2

    def entropy(t):
        return -np.mean(t * np.log(p) + (1 - t) * np.log1p(-p))

    np.testing.assert_allclose(grads["layer_0"]["kernel"], x.T @ (p - soft) / 27, atol=1e-6)
    found = jd.evaluate(state, recipe, (x, y))
    expected = entropy(soft), entropy(y), np.mean((p > 0.5) != y)
    np.testing.assert_allclose([loss, found["loss"], found["error"]], expected, rtol=1e-5)
    np.testing.assert_allclose(jd.predict(state, recipe, x), p, atol=1e-6)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_padding_counts_for_nothing(rng, smoothing):
    x, y = sentences(rng, 12)
    y[0] = -1
    recipe = jd.Recipe(
        model=table_model(),
        optimizer=optax.sgd(1.0),
        objective=jd.label_smoothing(smoothing),
        metrics={"first": lambda logits, ids: logits[..., 0]},
        task="tokens",
    )
    state, loss, grads = gradient(recipe, (x, y))
    table, inputs, targets = np.float64(state.params["table"]), x[y >= 0], y[y >= 0]
    log_p = special.log_softmax(table[inputs], axis=1)
    soft = (1 - smoothing) * np.eye(IDS)[targets] + smoothing / IDS
    expected = np.eye(IDS)[inputs].T @ (np.exp(log_p) - soft) / len(inputs)
    np.testing.assert_allclose(grads["table"], expected, atol=1e-6)
    np.testing.assert_allclose(loss, -(soft * log_p).sum(1).mean(), rtol=1e-5)
    nats = -log_p[np.arange(len(targets)), targets].mean()
    wrong, first = np.mean(log_p.argmax(1) != targets), table[inputs, 0].mean()
    assert jax.jit(jd.evaluate)(state, recipe, (x, y)) == pytest.approx(
        {"loss": nats, "perplexity": np.exp(nats), "error": wrong, "first": first}, rel=1e-5
    )
    np.testing.assert_array_equal(jd.predict(state, recipe, x), table[x].argmax(-1))
    _, loss, grads = gradient(recipe, (x, np.full_like(y, -1)))
    assert loss == 0 and not grads["table"].any()


def test_a_loss_of_ones_own_wins_and_is_weighted_by_tokens(rng):
    x, y = sentences(rng, 12)
    model = dataclasses.replace(table_model(), loss=lambda logits, ids: logits[:, 0, 0])
    recipe = jd.Recipe(model=model, optimizer=optax.sgd(1.0), task="tokens")
    state, loss, _ = gradient(recipe, (x, y))
    expected = np.average(np.float64(state.params["table"])[x[:, 0], 0], weights=(y >= 0).sum(1))
    found = jd.evaluate(state, recipe, (x, y))
    np.testing.assert_allclose([loss, found["loss"]], expected, rtol=1e-5)
    assert "perplexity" not in found


def test_the_interval_of_tokens_is_that_of_a_ratio(rng, tmp_path):
    (x, y), (x_test, y_test) = sentences(rng, 100), sentences(rng, 60)
    data = jd.Dataset.from_arrays(x, y, x_test, y_test, task="tokens")
    np.testing.assert_array_equal(data.test.x, x_test)

    def build(data, rate):
        return jd.Recipe(model=table_model(), optimizer=jd.momentum(rate), batch_size=45)

    points = [{"arm": "slow", "rate": 0.1}, {"arm": "fast", "rate": 1.0}]
    results = jd.sweep(build, points, data, seeds=3, epochs=3, workdir=tmp_path)
    sums = np.array([token_losses(r.params["table"], x_test, y_test).sum(1) for r in results.runs])
    counts, differences = (y_test >= 0).sum(1), sums[3:] - sums[:3]
    ratios = differences.sum(1, keepdims=True) / counts.sum()
    expected = over_seeds_and_examples(ratios + (differences - ratios * counts) / counts.mean())
    report = jd.report(results)
    found = report.comparisons[0].difference
    np.testing.assert_allclose([found.low, found.high], [expected.low, expected.high], rtol=1e-4)
    assert abs(over_seeds_and_examples(differences / np.maximum(counts, 1)).low - found.low) > 1e-3
    assert "test perplexity" in report.text
    assert f"{np.exp(sums[:3].sum(1) / counts.sum()).mean():.2f}" in report.text
    run = results.runs[0]
    np.testing.assert_allclose(run.per_example("scores/loss/sum"), sums[0], rtol=1e-5)
    np.testing.assert_array_equal(run.per_example("scores/loss/count"), counts)
    np.testing.assert_array_equal(run.predictions, run.params["table"][x_test].argmax(-1))

    ensemble = jd.load_ensemble(results, build, arm="slow")
    mean = np.mean([special.softmax(r.params["table"], axis=1) for r in results.runs[:3]], axis=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxdrop.inference.ensemble._HELD_OUTPUTS", 20 * 6 * IDS)
        answer = ensemble.predict(x_test)
    np.testing.assert_array_equal(answer.labels, mean[x_test].argmax(-1))
    np.testing.assert_allclose(answer.probabilities, mean[x_test].max(-1), rtol=1e-5)
    with pytest.raises(jd.InputError, match="ids up to 9"):
        ensemble.predict(np.full((20, 6), 9))


def test_tokens_in_folds_of_groups_with_a_search_and_the_best_epoch(rng, tmp_path):
    x, y = sentences(rng, 83)
    groups = rng.integers(0, 30, 83)
    data = jd.Dataset.from_arrays(x, y, task="tokens", groups=groups, folds=3)

    def build(data, rate):
        return jd.Recipe(model=table_model(), optimizer=jd.momentum(rate), batch_size="full")

    points = [{"arm": "a", "rate": jd.between(0.1, 1)}, {"arm": "b", "rate": jd.between(1, 3)}]
    options = {"seeds": 3, "epochs": 3, "trials": 4, "select": "best", "workdir": tmp_path}
    study = Study(jd.sweep(build, points, data, **options).stored)
    assert study.comparisons[0].covers == "examples"
    for run in study.groups[0].runs:
        rows = run.per_example("examples/row")
        rows = rows[rows >= 0]
        nats = token_losses(run.params["table"], x[rows], y[rows]).sum() / (y[rows] >= 0).sum()
        assert study.criterion.value(run, "test_loss") == pytest.approx(nats, rel=1e-5)


def several(rng, task, rows=200):
    x = rng.normal(size=(rows, 3))
    y = x @ [[1, 0.5], [-1, 0], [0, 1]] + rng.normal(size=(rows, 2))
    y = (y > [0, 1]).astype(int) if task == "multilabel" else y * [100, 0.01] + [1000, 0]
    return pd.DataFrame(x, columns=list("abc")).assign(heat=y[:, 0], cool=y[:, 1])


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_a_linear_model_reaches_the_optimum_and_predicts_each_target(command, rng, task):
    train, test, names = several(rng, task), several(rng, task, 50), ["heat", "cool"]
    train.to_csv("train.csv", index=False)
    test[test.columns[::-1]].to_csv("test.csv", index=False)
    flags = f"run --dataset=train.csv --test_file=test.csv --task={task} --label_columns=heat,cool"
    flags += " --model=linear --batch_size=full --learning_rate=1 --novalidation --workdir=w"
    assert command(*flags.split(), "--epochs=100")[0] == 0
    status, output = command(*flags.split(), "--epochs=300")
    assert status == 0 and "on from shorter runs" in output, output
    assert command("predict", "w", "--input=test.csv", "--output=out.csv")[0] == 0
    written, run = pd.read_csv("out.csv"), jd.load_results("w").run(epochs=300)
    x, x_test = train[list("abc")], test[list("abc")]
    if task == "regression":
        best = LinearRegression().fit(x, train[names]).predict(x_test)
        found, unit = written[[f"prediction_{n}" for n in names]], train[names].std(ddof=0).values
        each = np.sqrt(((best - test[names].values) ** 2).mean(axis=0))
        metric, overall = "rmse", np.sqrt(np.mean((each / unit) ** 2))
    else:
        # Beside such weights, its penalty is nothing.
        fits = (LogisticRegression(tol=1e-10).fit(x, train[n], sample_weight=1e9) for n in names)
        best = np.column_stack([fit.predict_proba(x_test)[:, 1] for fit in fits])
        found, unit = written[[f"probability_{n}" for n in names]], 1
        np.testing.assert_array_equal(written[[f"prediction_{n}" for n in names]], best > 0.5)
        each = ((best > 0.5) != test[names].values).mean(axis=0)
        metric, overall = "error", each.mean()
    for answers in (found, run.predictions):
        np.testing.assert_allclose(answers / unit, best / unit, atol=1e-4)
    recorded = [run.history[f"test_{metric}{end}"][-1] for end in ("", "_heat", "_cool")]
    np.testing.assert_allclose(recorded, [overall, *each], rtol=1e-4)
    assert f"test {metric} heat" in output.lower()


@pytest.mark.parametrize(
    ("task", "trick"), [("regression", "adversarial=0.1"), ("multilabel", "label_smoothing=0.1")]
)
def test_several_targets_take_tricks_folds_groups_and_a_search(command, rng, task, trick):
    several(rng, task, 90).assign(site=np.arange(90) // 4).to_csv("t.csv", index=False)
    flags = f"run --dataset=t.csv --task={task} --label_columns=heat,cool --group_column=site"
    flags += f" --folds=3 --num_seeds=3 --trials=4 --select=best --hidden=4 --epochs=2 --{trick}"
    flags += " --mixup=0.2 --keep=1 --weight_decay=0 --arm=a --arm=b:momentum=0.5"
    status, output = command(*flags.split())
    assert status == 0, output
    assert "all 90 rows, in 3 folds, by group" in next(Path().rglob("report.html")).read_text()


X, ONES = np.arange(40).reshape(20, 2) % IDS, np.ones((20, 2))


@pytest.mark.parametrize(
    ("task", "y", "message"),
    [
        ("classification", X, r"shape \(20, 2\).*multilabel"),
        ("regression", X[:19], r"shape \(19, 2\) for 20 examples"),
        ("regression", np.where(X == 3, np.nan, X), "row 1, column 1"),
        ("multilabel", X, "holds 2 at row 1, column 0.*0 or 1"),
        ("multilabel", X[:, 0] % 2, r"shape \(20,\).*\[examples, labels\]"),
        ("tokens", X - 100, "holds -100.*-1 for padding"),
        ("tokens", X / 2, "holds 0.5.*whole ids"),
        ("tokens", X * 10**9, "holds 1000000000"),
        ("tokens", -ONES, "padding"),
    ],
)
def test_wrong_targets_are_refused(task, y, message):
    with pytest.raises(jd.InputError, match=message):
        jd.Dataset.from_arrays(X, y, task=task)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("regression", {"model": jd.softmax(2, 1)}, r"\[batch, 1\] for targets \[batch, 2\]"),
        ("multilabel", {"model": jd.softmax(2, 3)}, r"\[batch, 3\] for targets \[batch, 2\]"),
        ("tokens", {"model": jd.softmax(2, IDS)}, r"returns \[batch, 5\].*\[batch, 2, 5\]"),
        ("tokens", {"model": table_model(4)}, r"returns \[batch, 2, 4\].*\[batch, 2, 5\]"),
        ("tokens", {"transform": jd.mixup(0.2)}, "mixup cannot work"),
        ("tokens", {"objective": jd.adversarial(0.1)}, "adversarial cannot work"),
        ("tokens", {"metrics": {"auc": jd.auc}}, "AUC needs one class"),
        ("tokens", {"metrics": {"top": lambda y, t: y.max()}}, "top gives one number"),
        ("tokens", {"task": "multilabel"}, "task='multilabel'"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused_before_training(tmp_path, task, options, message):
    targets = X % 2 if task == "multilabel" else (X + 1) % IDS
    data = jd.Dataset.from_arrays(X, targets, task=task, group_copies=False)
    recipe = jd.Recipe(**{"model": table_model(), "optimizer": jd.momentum(0.1)} | options)
    with pytest.raises(jd.InputError, match=message):
        jd.sweep(lambda data: recipe, [{}], data, seeds=1, epochs=1, workdir=tmp_path)
    with pytest.raises(jd.InputError, match=message):
        jd.train(jd.init_state(KEY, recipe), recipe, data, epochs=1)


def test_bfloat16_rounds_no_id():
    model = jd.Model(
        init=lambda key: {"w": jnp.zeros(2)},
        apply=lambda params, x, masks=None: params["w"] + (x % 2)[..., None] * jnp.arange(2),
    )
    recipe = jd.Recipe(model=model, optimizer=optax.sgd(1.0), precision="bfloat16", task="tokens")
    _, loss, _ = gradient(recipe, (np.float32([[1001]]), np.array([[1]])))
    assert loss == pytest.approx(np.log1p(np.exp(-1)), rel=1e-2)


def test_ids_beyond_the_embedding_are_refused():
    data = jd.Dataset.from_arrays(X + 3, X, task="tokens", group_copies=False)
    recipe = jd.Recipe(model=table_model(), optimizer=jd.momentum(0.1))
    with pytest.raises(jd.InputError, match=r"ids up to 7.*5 rows"):
        jd.train(jd.init_state(KEY, recipe), recipe, data, epochs=1)
