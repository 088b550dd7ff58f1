import errno
import itertools
import json
import os
import signal

import jax
import optax
import pytest
import toy
from numpy.testing import assert_allclose

import jaxdrop as jd
from jaxdrop.store.folder import locked
from jaxdrop.sweeps import execute
from jaxdrop.sweeps.trainer import Trainer

pytestmark = pytest.mark.usefixtures("reused_programs")

STUDY = {"seeds": 3, "max_parallel": 4}  # Two chunks, each of 4 epochs of 6 steps.


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return toy.contents(toy.sweep(tmp_path_factory.mktemp("unbroken"), **STUDY).workdir)


# Checkpoints after every slice of two steps, and signals itself at the Nth call of a function.
KILLED = """
import os, signal, sys, time, toy
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
from jaxdrop.sweeps import execute, trainer
folder, where, count, number = sys.argv[1:3] + [int(n) for n in sys.argv[3:]]
execute.CHECKPOINT_SECONDS, execute.CHECKPOINT_SHARE = (0, 1e9) if number == 9 else (1e9, 1)
train, calls = trainer.Trainer.train, []
trainer.Trainer.train = lambda self, most: train(self, 2)
owner = os if where == "fsync" else trainer.Trainer
original = getattr(owner, where)
def fatal(*arguments):
    calls.append(1)
    if len(calls) == count:
        if where == "fsync":
            os.ftruncate(arguments[0], 100)
        os.kill(os.getpid(), number)
        time.sleep(0.3)  # For the main thread, which handles signals.
    return original(*arguments)
setattr(owner, where, fatal)
toy.sweep(folder, seeds=3, max_parallel=4)
"""


@pytest.mark.parametrize(
    ("where", "count", "number", "saved"),
    [
        ("fsync", 1, signal.SIGKILL, 0),  # While writing the first manifest.
        ("fsync", 10, signal.SIGKILL, 8),  # While writing the fifth checkpoint.
        ("train", 17, signal.SIGKILL, 32),  # Within an epoch of the second chunk.
        ("train", 5, signal.SIGTERM, 10),
        ("train", 14, signal.SIGINT, 28),
    ],
)
def test_a_killed_sweep_ends_where_an_unbroken_one_does(
    tmp_path, python, unbroken, steps, where, count, number, saved
):
    assert python(KILLED, tmp_path, where, count, int(number), check=False).returncode == -number
    if saved:
        assert "unfinished" in {run.status for run in jd.load_results(tmp_path).runs}
    toy.sweep(tmp_path, **STUDY)
    assert toy.contents(tmp_path) == unbroken
    assert sum(steps) == 48 - saved


@pytest.mark.parametrize(("cost", "gaps"), [(0.01, (5, 10)), (1.0, (50, 53))])
def test_checkpoints_are_at_most_ten_seconds_apart_unless_they_cost_too_much(
    monkeypatch, cost, gaps
):
    now, saves, train = [0.0], [], Trainer.train

    def slow_train(self, most):
        count = train(self, most)
        now[0] += 0.5 * count
        return count

    def slow_save(self, *_):
        saves.append(now[0])
        now[0] += cost

    clock = type("Clock", (), {"monotonic": lambda: now[0], "perf_counter": lambda: now[0]})
    monkeypatch.setattr(execute, "time", clock)
    monkeypatch.setattr("jaxdrop.sweeps.writer.time", clock)
    monkeypatch.setattr(Trainer, "train", slow_train)
    monkeypatch.setattr(Trainer, "save", slow_save)
    toy.sweep(None, epochs=60)
    between = [b - a for a, b in itertools.pairwise(saves[:-1])]
    assert gaps[0] <= min(between) <= max(between) <= gaps[1]


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, unbroken, steps):
    def filling(_):
        if sum(steps) > 24:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", filling)
        toy.sweep(tmp_path, **STUDY)
    steps.clear()
    toy.sweep(tmp_path, **STUDY)
    assert (toy.contents(tmp_path), sum(steps)) == (unbroken, 24)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-9], lambda b: b[:-200] + bytes([b[-200] ^ 1]) + b[-199:], lambda _: b""],
)
def test_a_damaged_file_is_named_and_its_runs_are_redone(tmp_path, unbroken, steps, damage):
    for name, content in unbroken.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    victim = min((tmp_path / "chunks").iterdir())
    victim.write_bytes(damage(victim.read_bytes()))
    with pytest.warns(UserWarning, match=victim.name):
        toy.sweep(tmp_path, **STUDY)
    assert (toy.contents(tmp_path), sum(steps)) == (unbroken, 24)


def test_running_out_of_memory_suggests_a_size_that_keeps_the_checkpoint(
    tmp_path, monkeypatch, steps
):
    def build(data, learning_rate):
        # The key in this rule's state must survive the checkpoint too.
        rule = optax.chain(optax.add_noise(0.01, 0.5, key=0), jd.momentum(learning_rate))
        return jd.Recipe(model=jd.softmax(4, 3), optimizer=rule, batch_size=10)

    def run(folder, **options):
        points = jd.grid(learning_rate=[0.05, 0.1])
        return jd.sweep(build, points, toy.data(), seeds=2, epochs=2, workdir=folder, **options)

    def exhausted(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(execute, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(jd.InputError, match="--max_parallel=2"):
        run(tmp_path, callback=exhausted)
    steps.clear()
    resumed = run(tmp_path, max_parallel=2).to_dataframe()
    assert sum(steps) == 2 * (12 - 6)  # The first epoch was saved.
    assert_allclose(resumed["train_loss"], run(None).to_dataframe()["train_loss"], atol=1e-6)


def test_a_study_grows_by_what_is_missing_and_never_shrinks(tmp_path):
    rows = []
    options = {"epochs": 1, "callback": rows.extend}
    toy.sweep(tmp_path, [0.1], seeds=2, **options)
    toy.sweep(tmp_path, [0.05, 0.1], seeds=3, **options)
    results = toy.sweep(tmp_path, [0.05], seeds=[3], **options)
    trained = sorted((row["learning_rate"], row["seed"]) for row in rows)
    assert trained == [(rate, seed) for rate in (0.05, 0.1) for seed in (1, 2, 3)]
    assert len(results.to_dataframe()) == 6


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"data": toy.data(1)}, "data checksum"),
        ({"precision": "bfloat16"}, "precision: 'float32', then 'bfloat16'"),
        ({"build_version": "2"}, "build_version: '', then '2'"),
        ({"points": [{"arm": "a", "keep": 0.9}]}, "keep of arm 'a': 0.5, then 0.9"),
        ({"shard": (1, 2)}, "without shards"),
    ],
)
def test_incomparable_runs_are_refused_and_nothing_is_touched(tmp_path, changes, shown):
    study = {"points": [{"arm": "a", "keep": 0.5}], "data": toy.data(), "seeds": 1, "epochs": 1}
    before = toy.contents(jd.sweep(toy.build, **study, workdir=tmp_path).workdir)
    with pytest.raises(jd.InputError, match=shown):
        jd.sweep(toy.build, **study | changes, workdir=tmp_path)
    assert toy.contents(tmp_path) == before


def test_a_resume_notices_another_jax_or_generator(tmp_path):
    path = toy.sweep(tmp_path).workdir / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"versions": manifest["versions"] | {"jax": "0.1"}}))
    with pytest.warns(UserWarning, match=f"jax 0.1, now {jax.__version__}"):
        toy.sweep(tmp_path)
    path.write_text(json.dumps(manifest | {"generator": "rbg"}))
    with pytest.raises(jd.InputError, match="generator: 'rbg'"):
        toy.sweep(tmp_path)


def test_a_busy_folder_and_a_strangers_folder_are_refused(tmp_path, python):
    with locked(tmp_path):
        second = python("import sys, toy; toy.sweep(sys.argv[1])", tmp_path, check=False)
    assert "is busy" in second.stderr
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(jd.InputError, match="not a run folder"):
        toy.sweep(tmp_path)
    assert toy.contents(tmp_path) == {"thesis.tex": b"precious"}
