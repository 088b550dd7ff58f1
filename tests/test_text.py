"""Texts, transformers and large vocabularies."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxdrop as jd
from jaxdrop.cli import terminal
from jaxdrop.sweeps.program import Program, memory_needed

pytestmark = pytest.mark.usefixtures("no_figures")

MODEL = """
import flax.linen as nn

class Net(nn.Module):
    vocabulary: int
    causal: bool = True

    @nn.compact
    def __call__(self, ids, train=False):
        x = nn.Embed(self.vocabulary, 8)(ids)
        mask = nn.make_causal_mask(ids) if self.causal else None
        x += nn.MultiHeadDotProductAttention(1)(nn.LayerNorm()(x), mask=mask)
        return nn.Dense(self.vocabulary)(nn.Dropout(0.1, deterministic=not train)(x))

def make(data):
    return Net(data.num_classes)

def peeking(data):
    return Net(data.num_classes, causal=False)
"""


def walk(rng, characters):
    """Each letter is one of the two after the last, so the entropy is log 2."""
    return "".join("abcde"[i] for i in np.cumsum(rng.integers(1, 3, characters)) % 5)


def test_a_text_is_cut_in_order_and_no_window_crosses(rng, tmp_path):
    text = walk(rng, 5000) + "éz"
    (tmp_path / "t.txt").write_text(text, encoding="utf-8")
    data = jd.load_dataset(tmp_path / "t.txt", task="tokens", context=8)
    assert data.classes == (*"abcde", "<unknown>")
    parts = text[:3600], text[3600:4001], text[4001:-2] + "??"
    letters = np.array([*"abcde?"])
    for part, (x, y) in zip(parts, data.splits.values(), strict=True):
        assert "".join(letters[x.astype(int).ravel()]).startswith(part[:-1])
        places = np.flatnonzero(y.ravel() >= 0)
        assert list(letters[y.ravel()[places]]) == [part[i + 1] for i in places]
        assert len(places) > 0.97 * len(part)
    ends = np.flatnonzero(np.diff(data.test_groups))
    assert len(ends) == 17 and (data.test.labels[ends, -1] == -1).all()


def test_the_bundled_transformer_comes_close_to_a_texts_entropy(command, rng):
    Path("t.txt").write_text(walk(rng, 8000))
    flags = "run --task=tokens --dataset=t.txt --context=8 --hidden=8 --epochs=8 --batch_size=60"
    flags += " --schedule=cosine --keep=1 --optimizer=adamw --learning_rate=0.03 --workdir=w"
    status, output = command(*flags.split())
    assert status == 0 and "test perplexity" in output, output
    (run,) = jd.load_results("w").runs
    error = run.per_example("scores/loss").std() / math.sqrt(200)
    assert -2 * error < run.history["test_loss"][-1] - math.log(2) < 0.03
    Path("new.txt").write_text(text := walk(rng, 16))
    assert command("predict", "w", "--input=new.txt", "--output=out.csv")[0] == 0
    ids = pd.read_csv("out.csv").filter(like="prediction_").to_numpy().ravel()
    assert set((ids - ["abcde".index(c) for c in text]) % 5) <= {1, 2}


def test_a_flax_transformer_trains_unchanged(command, rng):
    Path("t.txt").write_text(walk(rng, 2000))
    Path("net.py").write_text(MODEL)
    flags = "run --task=tokens --dataset=t.txt --context=8 --batch_size=full --epochs=40"
    status, output = command(*flags.split(), "--model=net.py:make", "--workdir=w")
    assert status == 0, output
    assert jd.load_results("w").runs[0].history["test_loss"][-1] < 0.9
    status, output = command(*flags.split(), "--model=net.py:peeking")
    assert status == 2, output
    assert "depends on later characters" in output


def test_a_large_vocabulary_stays_within_the_plans_estimate(command, rng, monkeypatch):
    ids = rng.integers(0, 30_000, (2000, 129))
    ids[0] = 29_999
    np.savez("ids.npz", x_train=ids[:, :-1], y_train=ids[:, 1:])
    plans = []
    monkeypatch.setattr(terminal, "show_needs", plans.append)
    flags = "run --task=tokens --dataset=ids.npz --batch_size=16 --hidden=8 --dry_run"
    status, output = command(*flags.split())
    assert status == 0, output
    ((family, (job,)),) = plans[0].jobs.items()
    sizes, program = family.bytes, Program(family, job.chunk, plans[0].spec)
    assert sizes.predictions == 400 * 128 * 4
    needed = max(memory_needed(program.compiled(name)) for name in ("advance", "score"))
    assert needed < sizes.state + sizes.weights + sizes.data + sizes.activations < 1.1 * needed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mixup=0.2", "mixup cannot work"),
        ("--model=mlp", "model=mlp cannot work"),
        ("--arm=batch_norm", "has LayerNorm"),
        ("--arm=masked", "masked update cannot work"),
        ("--hidden=8/12", "one width"),
        ("--context=500", "smaller --context"),
        ("--test_file=t.txt", "test_file is for tables"),
        ("--task=regression --context=8", "context is for"),
        ("--task=classification --model=transformer", "--task=tokens"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(command, rng, flags, message):
    Path("t.txt").write_text(walk(rng, 2000))
    status, output = command("run", "--task=tokens", "--dataset=t.txt", *flags.split())
    assert status and message in output, output
