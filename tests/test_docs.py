"""The docs' examples, the example scripts and the studies' flag files all run."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxdrop as jd
from experiments.publishing import tables
from jaxdrop.cli import flags, terminal
from jaxdrop.data import catalogue
from jaxdrop.store.formats import add_settings, load_manifest

pytestmark = pytest.mark.usefixtures("no_figures")

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.S | re.M)
# These still run, but keep no results.
REPLACED = ("masked_update", "masked_update_full", "keep_mnist", "train_size_mnist")
PAGES = [page for page in tables.PAGES if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, command, optimised):
    scope = {}
    for language, code in BLOCK.findall(page.read_text()):
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
            continue
        if language == "python":
            exec(compile(code, page.name, "exec"), scope)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "jaxdrop"
            status, output = command(*arguments)
            assert status == 0, output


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
    ("script", "comparisons"),
    [("flax_cnn", 1), ("new_ideas", 3), ("resnet", 1), ("transformer", 2)],
)
def test_an_example_script_learns_and_reaches_its_verdicts(python, tmp_path, script, comparisons):
    path = ROOT / "experiments/examples" / f"{script}.py"
    runner = "import jaxdrop.analysis.figures as f; f.all_figures = lambda study: ();"
    runner += f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')"
    output = python(runner, "--num_seeds=2", "--epochs=6", f"--workdir={tmp_path}").stdout
    assert output.count("points of test error over 2 seeds") == comparisons
    assert jd.load_results(tmp_path).to_dataframe().query("epoch == 6")["test_error"].max() < 0.4


def test_the_example_loop_learns(capsys):
    runpy.run_path(str(ROOT / "experiments/examples/own_loop.py"), run_name="__main__")
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) < 6


@pytest.mark.parametrize("study", sorted(p.stem for p in ROOT.glob("experiments/*.flags")))
def test_a_studys_flag_file_passes_a_dry_run_and_matches_its_results(study, command, monkeypatch):
    # Stand-in data of MNIST's sizes, and no compiling: the dry run's last part has its own test.
    plans = []
    monkeypatch.setattr(terminal, "show_needs", plans.append)
    monkeypatch.setattr(catalogue, "load", lambda *_: blank_images())
    Path("data/uci").mkdir(parents=True)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["x", "target"])
    table.to_csv(f"data/uci/{study.removeprefix('uci_')}.csv", index=False)
    status, output = command("run", f"--experiment={study}", "--dry_run")
    assert status == 0, output
    if study in REPLACED:
        return
    asked, kept = plans[0].manifest, load_manifest(ROOT / "experiments/results" / study)
    add_settings(kept, asked.implied)
    assert (asked.settings, asked.seeds) == (kept.settings, kept.seeds)
    assert asked.precision == kept.precision


def blank_images():
    x, y = np.zeros((60_000, 2, 2), np.uint8), np.arange(60_000) % 10
    return {"x_train": x, "y_train": y, "x_test": x[:10], "y_test": y[:10]}


def test_the_published_tables_are_those_of_the_committed_results():
    for page in tables.PAGES:
        assert tables.refreshed(page.read_text()) == page.read_text()
