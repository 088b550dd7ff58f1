"""Small studies that between them take every path, through names that every release has.

As a script, `studies.py OUTPUT.npz NAME` saves all that one computes. Chunks of other sizes
round differently, so each study pins its own.
"""

import contextlib
import dataclasses
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd

import jaxdrop as jd

Arrays = dict[str, np.ndarray]


def table() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(150, 3)), columns=["a", "b", "c"])
    rows["colour"], rows["site"] = rng.choice(["red", "blue"], 150), rng.integers(30, size=150)
    rows["price"] = 50 + 9 * rows["a"] - 4 * rows["b"] + rng.normal(size=150)
    rows["label"] = pd.cut(rows["price"], [0, 46, 54, 100], labels=["low", "mid", "high"])
    rows.loc[::11, "c"] = None
    return rows


def outcome(results: jd.Results) -> Arrays:
    """The rows, each run's weights and predictions, and the verdicts."""
    rows = results.to_dataframe()
    found = {f"rows/{name}": rows[name].to_numpy(float) for name in results.columns}
    found["rows/status"] = rows["status"].to_numpy(str)
    for number, run in enumerate(results.runs):
        saved: tuple = run.predictions, run.targets, run.step
        with contextlib.suppress(jd.InputError):  # A beaten trial has no weights.
            saved += run.params, run.buffers
        found[f"run {number}"] = np.concatenate(jax.tree.leaves(saved), axis=None)
    for pair in jd.report(results).comparisons:
        ends = pair.difference and [pair.difference.mean, pair.difference.low, pair.difference.high]
        found[f"verdict/{pair.label}/{pair.baseline}"] = np.array(
            repr((pair.verdict, pair.covers, pair.p_value, ends))
        )
    return found


def command(*flags: str, predict: bool = False) -> Arrays:
    """Runs on the table, unless the flags say otherwise."""

    def jaxdrop(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "jaxdrop", *arguments], check=True)

    table().drop(columns=["site", "price"]).to_csv("classes.csv", index=False)
    table().drop(columns="label").to_csv("numbers.csv", index=False)
    common = ["--dataset=classes.csv", "--hidden=6", "--epochs=3", "--batch_size=25"]
    jaxdrop("run", *common, "--num_seeds=3", "--max_parallel=64", "--workdir=out", *flags)
    found = outcome(jd.load_results("out"))
    found["table"] = np.array(Path("out/results.csv").read_text())
    found["report"] = np.array(jd.report(jd.load_results("out"), figures=False).text)
    if predict:
        jaxdrop("predict", "out", "--input=numbers.csv", "--output=y.csv", "--samples=3")
        found["predict"] = np.array(Path("y.csv").read_text())
    return found


def noises() -> Arrays:
    return command(
        *("--arm=plain:keep=1", "--arm=dropout:learning_rate=0.03,0.1,1e30"),
        "--arm=gaussian:noise=gaussian:noise_window=0/0.5:momentum_form=nesterov",
        "--arm=dropconnect:noise=dropconnect:scaling=train:optimizer=adamw:weight_decay=0.1",
        "--arm=counted:noise=fixed_count:max_norm=1:schedule=cosine:final_momentum=0.95",
        predict=True,
    )


def masked_updates() -> Arrays:
    return command(
        *("--mask_per=batch", "--precision=bfloat16", "--arm=masked:update=masked"),
        "--arm=submatrix:update=masked:noise=fixed_count",
        "--arm=matched:update=matched:momentum_form=damped:weight_decay=0.01",
    )


def tricks() -> Arrays:
    return command(
        *("--dataset=digits", "--train_size=60", "--metric=calibration"),
        "--arm=batches:mixup=0.2:shift=1:batch_norm=true:label_smoothing=0.1",
        "--arm=steps:adversarial=0.1:virtual_adversarial=0.1:batch_size=full",
    )


def one_logit() -> Arrays:
    return command("--model=logistic", "--positive_class=low", "--arm=a", "--arm=b:keep=0.7")


def regression_in_folds_of_groups() -> Arrays:
    return command(
        *("--dataset=numbers.csv", "--task=regression", "--label_column=price", "--folds=3"),
        *("--group_column=site", "--learning_rate=0.01,0.03", "--arm=a:keep=1", "--arm=b"),
        predict=True,
    )


def search() -> Arrays:
    return command(
        "--trials=8",
        "--arm=plain:keep=1",
        "--arm=dropout:hidden=4,6",
        "--tune=hidden",
        "--arm=fixed:keep=1:learning_rate=0.1:weight_decay=0",
        predict=True,
    )


def grid_in_folds() -> Arrays:
    return command("--folds=3", "--learning_rate=0.01,0.03,0.031,1e30", "--arm=a:keep=1", "--arm=b")


def suite() -> Arrays:
    Path("s.suite").write_text(
        "iris --dataset=iris --folds=3 --metric=loss\nwine --dataset=wine\n"
        "cancer --dataset=breast_cancer --metric=auc\n"
        "sugar --dataset=diabetes --task=regression --folds=3\n"
    )
    flags = ["--hidden=6", "--epochs=3", "--num_seeds=3", "--trials=4", "--max_parallel=64"]
    flags += ["--arm=plain:keep=1", "--arm=dropout", "--arm=smooth:keep=1:label_smoothing=0.1"]
    subprocess.run(
        [sys.executable, "-m", "jaxdrop", "run", "--suite=s.suite", "--workdir=out", *flags],
        check=True,
    )
    found = {"pooled": np.array(Path("out/comparisons.csv").read_text())}
    for name in ("iris", "wine", "cancer", "sugar"):
        found[f"{name}/table"] = np.array(Path("out", name, "results.csv").read_text())
        found |= {f"{name}/{k}": v for k, v in outcome(jd.load_results(f"out/{name}")).items()}
    return found


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(6)(x))
        return nn.Dense(3)(nn.Dropout(0.3, deterministic=not train)(nn.relu(x)))


def build(data: jd.Dataset, keep: float, kind: str = "mlp") -> jd.Recipe:
    recipe = jd.Recipe(
        model=jd.mlp((data.features, 6, 3)),
        noise=jd.bernoulli(keep),
        optimizer=jd.momentum(0.1),
        batch_size=25,
    )
    if kind == "mlp":
        return recipe
    model = jd.from_flax(Net(), np.zeros((1, data.features), np.float32))
    return dataclasses.replace(recipe, model=model, optimizer=optax.contrib.schedule_free_sgd(0.3))


def data() -> jd.Dataset:
    return jd.load_dataset(table(), ignore_columns=["price"], group_column="site")


def sweep(kind: str = "mlp", **options: Any) -> jd.Results:
    points = [{"arm": "a", "keep": 1.0, "kind": kind}, {"arm": "b", "keep": 0.7, "kind": kind}]
    return jd.sweep(build, points, data(), seeds=3, max_parallel=4, workdir="out", **options)


def flax_with_state_at_the_best_epoch() -> Arrays:
    return outcome(sweep("flax", epochs=5, select="best", metric="auc"))


def resumed_and_lengthened() -> Arrays:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        sweep(epochs=3, callback=lambda _: signal.raise_signal(signal.SIGINT))
    stopped = np.array([run.status for run in jd.load_results("out").runs])
    sweep(epochs=3)
    return outcome(sweep(epochs=5)) | {"stopped": stopped}


def pure_functions() -> Arrays:
    recipe, examples = build(data(), 0.8), data()

    def run(key: jax.Array) -> Any:
        state, history = jd.train(jd.init_state(key, recipe), recipe, examples, epochs=2)
        return state.params, history, jd.evaluate(state, recipe, examples.train, key=key, samples=3)

    found = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 2))
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(found)}


STUDIES: dict[str, Callable[[], Arrays]] = {
    study.__name__: study
    for study in (
        noises,
        masked_updates,
        tricks,
        one_logit,
        regression_in_folds_of_groups,
        search,
        grid_in_folds,
        suite,
        flax_with_state_at_the_best_epoch,
        resumed_and_lengthened,
        pure_functions,
    )
}

if __name__ == "__main__":
    computed: Any = STUDIES[sys.argv[2]]()
    np.savez(sys.argv[1], **computed)
