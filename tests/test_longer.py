"""More epochs in the same folder."""

import dataclasses
import re
from pathlib import Path

import optax
import pandas as pd
import pytest
import toy
from numpy.testing import assert_array_equal

import jaxdrop as jd

pytestmark = pytest.mark.usefixtures("no_figures", "reused_programs")


def test_three_epochs_and_then_six_equal_six_at_once(tmp_path, steps):
    short = toy.sweep(tmp_path, epochs=3).to_dataframe()
    both = toy.sweep(tmp_path, epochs=6)
    assert sum(steps) == 6 * 6
    once, table = toy.sweep(None, epochs=6), both.to_dataframe()
    for epochs, expected in ((3, short), (6, once.to_dataframe())):
        found = table[table["epochs"] == epochs].reset_index(drop=True)
        assert found.pop("chosen").any() == (epochs == 6)
        pd.testing.assert_frame_equal(found, expected[found.columns], check_exact=True)
    ends = (results.run(epochs=6, learning_rate=0.1, seed=2) for results in (both, once))
    assert_array_equal(*(run.params["layer_0"]["kernel"] for run in ends))


def test_named_arms_continue_and_the_shorter_folder_is_named(command, steps):
    flags = ["--model=softmax", "--batch_size=full", "--arm=a", "--arm=b:momentum=0.5"]
    assert command("run", *flags, "--epochs=3", "--num_seeds=2")[0] == 0
    (short,) = Path("runs").iterdir()
    output = command("run", *flags, "--epochs=6", "--num_seeds=2")[1]
    assert re.search(rf"shorter study.*--workdir={short}", output)
    (long,) = set(Path("runs").iterdir()) - {short}
    steps.clear()
    status, output = command("run", *flags, "--epochs=6", "--num_seeds=2", f"--workdir={short}")
    assert (status, sum(steps)) == (0, 3)
    assert "4 of them on from shorter runs" in output
    continued = pd.read_csv(short / "results.csv").query("epochs == 6").reset_index(drop=True)
    pd.testing.assert_frame_equal(continued, pd.read_csv(long / "results.csv"))


def scheduled(data, epochs):
    rule = jd.momentum(optax.cosine_decay_schedule(0.1, 6 * epochs))
    return dataclasses.replace(toy.build(data), optimizer=rule)


@pytest.mark.parametrize(
    ("build", "options", "why"),
    [(scheduled, {}, "depend on the length"), (toy.build, {"save_weights": False}, "not saved")],
)
def test_a_run_that_cannot_continue_says_so_and_starts_afresh(tmp_path, steps, build, options, why):
    def run(folder, epochs):
        return jd.sweep(build, [{}], toy.data(), seeds=1, epochs=epochs, workdir=folder, **options)

    run(tmp_path, 1)
    with pytest.warns(jd.JaxdropWarning, match=why):
        longer = run(tmp_path, 2).run(epochs=2)
    assert sum(steps) == 6 + 12
    assert_array_equal(longer.history["test_loss"], run(None, 2).run().history["test_loss"])


def test_a_build_that_names_epochs_without_using_them_continues(tmp_path, steps):
    for epochs in (1, 2):
        jd.sweep(
            lambda d, epochs: toy.build(d),
            [{}],
            toy.data(),
            seeds=1,
            epochs=epochs,
            workdir=tmp_path,
        )
    assert sum(steps) == 12
