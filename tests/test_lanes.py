"""Jobs that train side by side give what they give in turn, and stop as safely."""

import os
import signal
import threading
import time

import pandas as pd
import pytest
import toy

import jaxdrop as jd
from jaxdrop.sweeps import capacity, devices
from jaxdrop.sweeps.trainer import Trainer

RATE = jd.between(0.01, 1, scale="log")
DATA = {name: toy.data(seed) for seed, name in enumerate("ab")}


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(capacity, "_WORTH_SHARING", 0)
    monkeypatch.setattr(devices, "cores", lambda: 3)


@pytest.fixture
def busiest(monkeypatch):
    """The most runs that were in training at one time, as a list of one number."""
    most, busy, train = [0], [], Trainer.train

    def slow(self, steps):
        busy.append(len(self.job.settings))
        most[0] = max(most[0], sum(busy))
        time.sleep(0.02)
        busy.remove(len(self.job.settings))
        return train(self, steps)

    monkeypatch.setattr(Trainer, "train", slow)
    return most


def search(workdir, **options):
    points = [{"learning_rate": RATE}]
    return jd.sweep(
        toy.build, points, DATA, seeds=5, epochs=4, trials=4, workdir=workdir, **options
    )


def test_side_by_side_equals_in_turn_and_the_callback_stays_in_the_callers_thread(
    tmp_path, monkeypatch, busiest
):
    threads = set()
    together = search(tmp_path / "a", callback=lambda _: threads.add(threading.current_thread()))
    assert (busiest, threads) == ([12], {threading.current_thread()})
    monkeypatch.setattr(devices, "cores", lambda: 1)
    alone = search(tmp_path / "b")
    pd.testing.assert_frame_equal(together.to_dataframe(), alone.to_dataframe(), atol=1e-5)
    assert len(list((tmp_path / "a").glob("*/chosen/*"))) == 10


def test_max_parallel_bounds_all_jobs_together(busiest):
    toy.sweep(None, seeds=9, max_parallel=6)
    assert busiest == [6]


def test_jobs_take_turns_if_memory_holds_only_one(monkeypatch, busiest):
    monkeypatch.setattr("jaxdrop.sweeps.program.Program.memory", lambda _: 10**9)
    monkeypatch.setattr(devices, "free_memory", lambda: 2 * 10**9)
    search(None)
    assert busiest == [4]


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("stop", "error"),
    [(lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt), (fail, ZeroDivisionError)],
)
def test_a_stop_ends_every_job_and_the_rest_gives_the_whole(
    tmp_path, request, busiest, stop, error
):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    calls = []

    def callback(rows):
        calls.append(rows)
        if len(calls) == 5:
            stop()

    with pytest.raises(error):
        search(tmp_path / "stopped", callback=callback)
    written, heard = toy.contents(tmp_path), len(calls)
    time.sleep(0.1)
    assert (toy.contents(tmp_path), len(calls)) == (written, heard)
    runs = jd.load_results(tmp_path / "stopped/a").runs
    assert any(run.status == "unfinished" and run.epoch for run in runs)
    search(tmp_path / "stopped")
    search(tmp_path / "whole")
    assert toy.contents(tmp_path / "stopped") == toy.contents(tmp_path / "whole")
