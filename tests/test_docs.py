"""The docs' examples, the example scripts and the studies' flag files all run."""

import functools
import re
import runpy
import shlex
from pathlib import Path

import absl.flags
import numpy as np
import pandas as pd
import pytest

import jaxdrop as jd
from experiments.publishing import tables
from jaxdrop.cli import arguments, flags, suite
from jaxdrop.data import catalogue
from jaxdrop.settings import bundled
from jaxdrop.store.formats import LATER_SETTINGS, load_manifest
from jaxdrop.sweeps.asked import with_trials

pytestmark = pytest.mark.usefixtures("no_figures")

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.S | re.M)
STUDIES = {path.stem: path for path in sorted(ROOT.glob("experiments/**/*.flags"))}
PAGES = [page for page in tables.PAGES if BLOCK.search(page.read_text())]


@pytest.fixture
def short_suites(command, monkeypatch):
    """The suites with only a few of their data sets, which need no download, and two trials."""
    for name, kept in (("tables", ("haberman", "pima", "yacht")), ("profile", ("regression",))):
        lines = bundled.suite_file(name).read_text().splitlines()
        Path(name).write_text("\n".join(line for line in lines if line.startswith(("--", *kept))))
    monkeypatch.setattr(jd, "judge", functools.partial(jd.judge, trials=2))


@pytest.mark.filterwarnings("ignore:2 trials are few")
@pytest.mark.usefixtures("short_suites")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, command, monkeypatch):
    """A search gets fewer seeds."""
    monkeypatch.setattr("jaxdrop.sweeps.asked._SEARCH_SEEDS", 2)
    scope = {}
    for language, code in BLOCK.findall(page.read_text()):
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
            continue
        if language == "python":
            exec(compile(code, page.name, "exec"), scope)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True)
            assert program == "jaxdrop"
            scope.clear()  # A reader has left Python for the shell.
            status, output = command(*words, *["--trials=2"] * ("--suite" in line))
            assert status == 0, output
            assert "failed" not in output
            assert "--suite" not in line or output.count(" recorded\n") >= 14
            assert not ("--suite" in line and "--arm" in line) or " trained\n" in output


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_figures_exist(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert not [link for link in links if not (page.parent / link).exists()]


def test_the_references_cover_every_public_name_and_flag():
    api, manual = ((ROOT / "docs" / name).read_text() for name in ("api.md", "command.md"))
    assert not [name for name in jd.__all__ if not re.search(rf"`{name}[`(]", api)]
    names = flags.parse("run", []).defaults
    assert not [name for name in names if not re.search(rf"`--(no)?{name}[`=]", manual)]


@pytest.mark.parametrize(
    ("script", "epochs", "comparisons"),
    [("flax_cnn", 6, 1), ("new_ideas", 2, 3), ("resnet", 3, 1), ("transformer", 3, 2)],
)
def test_an_example_script_learns_and_reaches_its_verdicts(
    tmp_path, capsys, request, script, epochs, comparisons
):
    given = {"num_seeds": 2, "epochs": epochs, "workdir": tmp_path}
    main = runpy.run_path(str(ROOT / "experiments/examples" / f"{script}.py"))["main"]
    request.addfinalizer(lambda: absl.flags.FLAGS.remove_flag_values(given))
    main(absl.flags.FLAGS([script, *(f"--{name}={value}" for name, value in given.items())]))
    output = capsys.readouterr().out
    assert output.count("points of test error over 2 seeds") == comparisons
    last = jd.load_results(tmp_path).to_dataframe().query("epoch == epochs")
    assert last["test_error"].max() < 0.4


def test_the_example_loop_learns(capsys):
    runpy.run_path(str(ROOT / "experiments/examples/own_loop.py"), run_name="__main__")
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) < 6


@pytest.mark.parametrize("study", STUDIES)
def test_a_studys_flag_file_is_valid_and_matches_its_results(study, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "load", lambda *_: blank_images())
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["x", "target"])
    load = arguments.load_dataset
    monkeypatch.setattr(
        arguments,
        "load_dataset",
        lambda name, **options: load(table if name.endswith(".csv") else name, **options),
    )
    options, kept = flags.parse("run", [f"--experiment={study}"]), tables.RESULTS / study
    assert kept.exists() == (study not in ("quickstart", "searched_2015_full"))
    if options.suite:  # Only its summaries are kept.
        assert suite.read_lines(options)
        arms = {arm.partition(":")[0] for arm in options.arm}
        assert arms < set(pd.read_csv(kept / "comparisons.csv")["arm"])
        return
    asked = arguments.sweep_arguments(options)
    if kept.exists():
        manifest = load_manifest(kept)
        points = with_trials(asked["points"], options.trials)
        assert points == [LATER_SETTINGS | point for point in manifest.settings]
        assert {*map(tuple, manifest.seeds)} == {tuple(asked["seeds"])}
        assert asked["precision"] == manifest.precision


def blank_images():
    x, y = np.zeros((60_000, 2, 2), np.uint8), np.arange(60_000) % 10
    return {"x_train": x, "y_train": y, "x_test": x[:10], "y_test": y[:10]}


def test_the_published_tables_are_those_of_the_committed_results():
    for page in tables.PAGES:
        assert tables.refreshed(page.read_text()) == page.read_text()
