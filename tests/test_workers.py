"""Jobs that train side by side give what they give in turn, and stop as safely."""

import dataclasses
import os
import signal
import threading
import time

import pandas as pd
import pytest
import toy

import jaxdrop as jd
from jaxdrop.sweeps import capacity, devices, execute
from jaxdrop.sweeps.workers import workers

pytestmark = pytest.mark.usefixtures("reused_programs")

RATE = jd.between(0.01, 1, scale="log")
DATA = {name: toy.data(seed) for seed, name in enumerate("ab")}


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(capacity, "_WORTH_SHARING", 0)
    monkeypatch.setattr(devices, "cores", lambda: 3)


@pytest.fixture
def meeting(monkeypatch):
    """`meeting(n)` holds the first `n` chunks until all of them train, or fails after a minute.

    It returns the number of runs that were in training each time that a chunk began.
    """

    def arrange(chunks):
        barrier, lock, busy, seen = threading.Barrier(chunks), threading.Lock(), [], []
        train = execute._Execution._train_chunk

        def counted(self, writer, job, *rest):
            with lock:
                busy.append(len(job.settings))
                seen.append(sum(busy))
                is_early = len(seen) <= chunks
            if is_early:
                barrier.wait(60)
            try:
                return train(self, writer, job, *rest)
            finally:
                busy.remove(len(job.settings))

        monkeypatch.setattr(execute._Execution, "_train_chunk", counted)
        return seen

    return arrange


def search(workdir, **options):
    points = [{"learning_rate": RATE}]
    return jd.sweep(
        toy.build, points, DATA, seeds=5, epochs=4, trials=4, workdir=workdir, **options
    )


def test_side_by_side_equals_in_turn_and_callbacks_come_one_at_a_time(
    tmp_path, monkeypatch, meeting
):
    inside = threading.Lock()

    def callback(_):
        assert inside.acquire(blocking=False)
        time.sleep(0.002)
        inside.release()

    busy = meeting(3)
    together = search(tmp_path / "a", callback=callback)
    assert max(busy) == 12
    monkeypatch.setattr(devices, "cores", lambda: 1)
    alone = search(tmp_path / "b")
    pd.testing.assert_frame_equal(together.to_dataframe(), alone.to_dataframe(), atol=1e-5)
    assert len(list((tmp_path / "a").glob("*/chosen/*"))) == 10


def test_max_parallel_bounds_all_jobs_together(meeting):
    busy = meeting(3)
    toy.sweep(None, seeds=9, max_parallel=6)
    assert max(busy) == 6


def test_jobs_take_turns_if_memory_holds_only_one(monkeypatch, meeting):
    monkeypatch.setattr("jaxdrop.sweeps.program.Program.memory", 10**9)
    monkeypatch.setattr(devices, "free_memory", lambda: 2 * 10**9)
    busy = meeting(1)
    search(None)
    assert max(busy) == 4


def test_work_that_is_queued_is_cancelled_when_the_sweep_stops(monkeypatch):
    monkeypatch.setattr(devices, "host_cores", lambda: 1)
    release = threading.Event()
    with pytest.raises(ZeroDivisionError), workers() as pool:
        _, queued = (pool.compilers.submit(release.wait, 60) for _ in range(2))
        fail()
    release.set()
    assert queued.cancelled()


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.3)  # For the main thread, which handles signals.


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("stop", "error"),
    [(interrupt, KeyboardInterrupt), (fail, ZeroDivisionError)],
)
def test_a_stop_ends_every_job_and_the_rest_gives_the_whole(tmp_path, request, stop, error):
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


def test_sigterm_ends_a_script_with_its_table_written(tmp_path, python):
    script = """import os, sys, time, toy
def stop(rows):
    os.kill(os.getpid(), 15)
    time.sleep(0.3)  # For the main thread, which handles signals.
toy.sweep(sys.argv[1], epochs=1, callback=stop)"""
    assert python(script, tmp_path, check=False).returncode == -15
    assert len((tmp_path / "results.csv").read_text().splitlines()) > 1


def test_a_callback_that_raises_loses_no_training(tmp_path, steps):
    with pytest.raises(ZeroDivisionError):
        toy.sweep(tmp_path, rates=[0.1], seeds=1, epochs=1, callback=lambda _: 1 / 0)
    steps.clear()
    assert toy.sweep(tmp_path, rates=[0.1], seeds=1, epochs=1).runs[0].status == "ok"
    assert not steps


def test_a_probe_whose_code_has_changed_is_refused(tmp_path):
    def with_probe(factor):
        probes = {"size": lambda state, *_: factor * state.params["layer_0"]["bias"].sum()}
        return lambda data: dataclasses.replace(toy.build(data), probes=probes)

    jd.sweep(with_probe(1), [{}], toy.data(), seeds=1, epochs=1, workdir=tmp_path)
    toy.plan(tmp_path, build=with_probe(1), seeds=2)
    with pytest.raises(jd.InputError, match="probe size"):
        toy.plan(tmp_path, build=with_probe(2), seeds=2)
