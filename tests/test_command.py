import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import parse
from jaxdrop.settings.build import build

pytestmark = pytest.mark.usefixtures("no_figures")

SMALL = ["--model=softmax", "--epochs=2", "--batch_size=full"]


def points(*flags):
    return sweep_arguments(parse("run", flags))["points"]


def test_a_short_quickstart_learns_freezes_and_ends_with_a_verdict(command, optimised):
    status, output = command(
        "run", "--experiment=quickstart", "--hidden=32", "--epochs=40", "--num_seeds=3"
    )
    assert status == 0, output
    (folder,) = Path("runs").iterdir()
    table = pd.read_csv(folder / "results.csv").query("epoch == epochs")
    assert (table.groupby(["arm", "seed"])["test_error"].min() < 0.15).tolist() == [True] * 9
    assert (table.groupby("arm")["frozen_fraction"].mean() > 0.1).tolist() == [False, True, False]
    assert output.count("with 16 trials each") == 2
    for expected in ("1 x cpu in float32", "training 100%", "verdict", str(folder / "report.html")):
        assert expected in output
    assert "jaxdrop run" in (folder / "report.html").read_text()


def test_flags_txt_replays_a_run_and_report_rebuilds_its_page(command):
    arms = ["--arm=it's #1", "--arm=b:keep=0.5", "--baseline=b", "--seeds=3,8", "--nocenter"]
    assert command("run", *SMALL, *arms, "--workdir=a")[0] == 0
    assert command("run", "--flagfile=a/flags.txt", "--workdir=b")[0] == 0
    for name in ("results.csv", "flags.txt", "report.html"):
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes()
    Path("b/report.html").unlink()
    assert command("report", "b")[0] == 0
    assert Path("a/report.html").read_bytes() == Path("b/report.html").read_bytes()
    assert json.loads(Path("a/manifest.json").read_text())["data"]["center"] is False


def test_a_dry_run_prints_its_needs_and_writes_nothing(command):
    status, output = command("run", *SMALL, "--learning_rate=0.1,0.2", "--num_seeds=3", "--dry_run")
    assert status == 0
    for expected in (
        "learning_rate = 0.1, 0.2",
        "6 left to train",
        "programs: 1",
        "chunks:",
        "a device, and about",
        "disk:",
    ):
        assert expected in output
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--keep=0", "above 0"),
        ("--keep=1.5", "at most 1"),
        ("--keep=nan", "at most 1"),
        ("--hidden=32 --keep=0.8/0.5/0.5", "2 sites"),
        ("--keep=0.8/0.3,0.5", "slip"),
        ("--hidden=256,256", "256/256"),
        ("--hidden=99999999", "past the limit"),
        ("--keep=1 --input_keep=0.5", "one form"),
        ("--learning_rat=0.1", "Did you mean --learning_rate"),
        ("--dataset=mnsit", "Did you mean mnist"),
        ("--dataset=absent.csv", "no file"),
        ("--experiment=quikstart", "Did you mean quickstart"),
        ("--flagfile=absent", "Cannot read"),
        ("--arm=a:dataset=mnist", "differ within a sweep"),
        ("--arm=a:scale=standard", "as a flag"),
        ("--arm=a:dropout=0", "keep=1 has no dropout"),
        ("--arm=a:keep=1,epochs=5", "after a colon"),
        ("--lr=0.1", "Use --learning_rate"),
        ("--arm=keep=1", "no name"),
        ("--arm=a --arm=a", "same name"),
        ("--arm=a --baseline=b", "baseline arm"),
        ("--tune=rate", "setting to tune"),
        ("--margin=0", "above 0"),
        ("--model=logistic --positive_class=11", "positive_class"),
        ("--seeds=1,1", "without repeats"),
        ("--seeds=1 --num_seeds=2", "one or the other"),
        ("--num_seeds=1000000000", "past the limit"),
        ("--num_seeds=few", "num_seeds"),
        ("--shard=9/8", "N/N"),
        ("--precision=float16", "bfloat16"),
        ("mnist", "not a flag"),
    ],
)
def test_a_wrong_value_gives_one_message_before_any_compilation(command, compilations, flags, said):
    status, output = command("run", *flags.split())
    assert status == 2
    assert output.startswith("error: ")
    assert output.count("\n") == 1
    assert said in output
    assert not compilations
    assert not list(Path().iterdir())


def test_arms_cross_with_axes_and_replace_them():
    arms = ["--arm=a", "--arm=b:keep=1:learning_rate=0.5:weight_decay=1e-4,1e-3"]
    found = points("--learning_rate=0.03,0.1", "--hidden_keep=0.6", *arms)
    names = ("arm", "learning_rate", "weight_decay", "keep", "input_keep", "hidden_keep")
    assert [tuple(point[name] for name in names) for point in found] == [
        ("a", 0.03, 0, None, 0.8, 0.6),
        ("a", 0.1, 0, None, 0.8, 0.6),
        ("b", 0.5, 1e-4, 1, None, None),
        ("b", 0.5, 1e-3, 1, None, None),
    ]
    with pytest.warns(jd.JaxdropWarning, match="its input_keep is the default"):
        assert points("--keep=1", "--arm=a:hidden_keep=0.7")[0]["input_keep"] == 0.8
    assert [p["epochs"] for p in points("--min_steps=99", "--train_size=150,1000")] == [50, 20]


def test_arms_that_differ_only_in_name_draw_a_warning(command):
    arms = ["--arm=plain", "--arm=mine", "--arm=noisy:keep=0.5"]
    _, output = command("run", *SMALL, *arms, "--dry_run")
    assert output.count("same settings") == 1
    assert "'plain' and 'mine' have the same settings" in output


def test_the_command_line_beats_a_flag_file_however_that_was_typed(tmp_path):
    lines = [
        "\ufeff# A study",
        '--hidden="8/8"  # two layers',
        "--epochs 3 \\",
        "",
        " --keep = 0.5",
    ]
    lines += ["--num_seeds=9", "--arm=a:momentum=0.5", "--arm=b"]
    (tmp_path / "f").write_bytes("\r\n".join(lines).encode())
    flags = ["--seeds=4", "--arm=a:momentum=0", "--hidden_keep=0.9", f"--flagfile={tmp_path / 'f'}"]
    arguments = sweep_arguments(parse("run", flags))
    assert arguments["seeds"] == [4]
    assert arguments["points"] == points(
        "--hidden=8/8", "--epochs=3", "--hidden_keep=0.9", "--arm=a:momentum=0", "--arm=b"
    )


def test_the_flags_reach_the_recipe(digits):
    def recipe_for(*flags):
        (point,) = points("--hidden=8", *flags)
        return build(digits, **{k: v for k, v in point.items() if k not in ("arm", "train_size")})

    masked = ["--update=masked", "--mask_per=batch"]
    assert recipe_for(*masked, "--noise=fixed_count").step is jd.submatrix_step
    assert recipe_for(*masked).step is not jd.submatrix_step
    assert recipe_for("--model=softmax").noise is None

    flags = ["--schedule=linear", "--epochs=4", "--batch_size=full", "--momentum_form=damped"]
    recipe = recipe_for(*flags, "--init_scale=0.002", "--max_norm=99/0.001")
    state = jd.init_state(jax.random.key(0), recipe)
    assert_allclose(np.std(state.params["layer_0"]["kernel"]), 0.002, rtol=0.1)
    ones, opt_state, moves = jax.tree.map(np.ones_like, state.params), state.opt_state, []
    for _ in range(2):
        updates, opt_state = recipe.optimizer.update(ones, opt_state, state.params)
        moves.append(updates["layer_0"]["kernel"][0, 0])
    assert_allclose(moves, [-0.01, -0.009 - 0.0075], rtol=1e-5)
    ends = state.params["layer_1"]["kernel"] + updates["layer_1"]["kernel"]
    assert_allclose(np.linalg.norm(ends, axis=0), 0.001, rtol=1e-3)


def test_an_unused_gpu_is_announced(command, tmp_path, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("the GPU is in use")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Mock 9000 (UUID: 1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert "NOT BEING USED (GPU 0: Mock 9000)" in command("run", *SMALL, "--dry_run")[1]


def test_a_hung_nvidia_smi_is_not_waited_for(command, tmp_path, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("the GPU is in use")
    script = f"touch {tmp_path}/asked; sleep 5; touch {tmp_path}/answered"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("jaxdrop.sweeps.devices._NVIDIA_SMI_SECONDS", 1)
    assert command("run", *SMALL, "--dry_run")[0] == 0
    assert (tmp_path / "asked").exists()
    assert not (tmp_path / "answered").exists()


def test_sigterm_checkpoints_a_shard_and_report_reads_it_unfinished(command, tmp_path):
    flags = [*SMALL, "--epochs=9999999", "--eval_every=50", "--num_seeds=2", "--shard=2/2"]
    arguments = [sys.executable, "-m", "jaxdrop", "run", *flags, "--workdir=out"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob("out/*/chunks/*.safetensors")):
            time.sleep(0.1)
        process.terminate()
        assert process.communicate(timeout=60)[1].endswith("same command to continue.\n")
    assert process.returncode == 128 + signal.SIGTERM
    status, output = command("report", "out")
    assert status == 0
    assert "Missing shards: 1/2" in output
    assert "1 of 1 runs are unfinished" in output
    assert set(pd.read_csv("out/results.csv")["seed"]) == {2}


def test_help_does_not_wait_for_jax(python):
    script = "import sys, jaxdrop.cli.main as m; m.main(['-h']); assert 'jax' not in sys.modules"
    assert "--learning_rate" in python(script).stdout


def test_importing_has_no_side_effects(python):
    python("""
import sys, absl.flags, absl.logging, flax, jax, optax
flags, settings = set(absl.flags.FLAGS), dict(jax.config.values)
from jaxdrop import *
from jaxdrop.cli import main, predict, report, run
assert (flags, settings) == (set(absl.flags.FLAGS), dict(jax.config.values))
assert not {"tensorflow_datasets", "matplotlib", "sklearn"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # This fails once JAX has started.
""")
