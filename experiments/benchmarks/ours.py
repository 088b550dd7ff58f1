"""jaxdrop's contenders. All take their plan from the flags of `jaxdrop run`."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jaxdrop as jd
from experiments.benchmarks.work import Contender, Work
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import parse
from jaxdrop.sweeps import devices, memory, trainer
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.trainer import Trainer


def arguments_for(flags: list[str]) -> dict[str, Any]:
    return sweep_arguments(parse("run", flags))


def plan_of(arguments: dict[str, Any], folder: Path | None = None) -> Plan:
    plans: list[Plan] = []
    jd.sweep(**arguments, workdir=folder, on_plan=plans.append, dry_run=True)
    return plans[0]


def _arguments(work: Work, *flags: str) -> dict[str, Any]:
    model = f"--hidden={'/'.join(map(str, work.hidden))}" if work.hidden else "--model=softmax"
    rates = f"--learning_rate={','.join(map(str, work.rates))}"
    common = ["--dataset=mnist", "--epochs=100", model, rates, f"--num_seeds={work.seeds}"]
    return arguments_for([*common, *flags])


def command(work: Work, folder: Path) -> Contender:
    """The command's whole loop, checkpoints included, paused after each turn's steps."""
    arguments = _arguments(work, "--eval_every=100")
    go: queue.Queue[bool] = queue.Queue()
    done: queue.Queue[None] = queue.Queue()
    take_steps = Trainer.train

    def pausing(running: Trainer, most: int) -> int:
        if running.step and not running.step % work.steps:
            done.put(None)
            if not go.get():
                raise KeyboardInterrupt
        return take_steps(running, min(most, work.steps - running.step % work.steps))

    def train() -> None:
        go.get()
        with mock.patch.object(Trainer, "train", pausing), contextlib.suppress(KeyboardInterrupt):
            jd.sweep(**arguments, workdir=folder)

    def turn() -> None:
        go.put(True)
        done.get(timeout=600)

    def stop() -> None:
        go.put(False)
        thread.join()

    thread = threading.Thread(target=train)
    thread.start()
    # Its latest checkpoint is what a resumed sweep would start from.
    return Contender(turn, lambda: _worst_error(_trainers(plan_of(arguments, folder))), stop)


def chunks(work: Work, *flags: str) -> Contender:
    """The command's own chunks and programs, taking turns so that every run advances."""
    arguments = _arguments(work, *flags)
    trainers = _trainers(plan_of(arguments))

    def advance(running: Trainer) -> None:
        left = work.steps
        while left:
            left -= running.train(left)

    def turn() -> None:
        with ThreadPoolExecutor(devices.cores()) as lanes:
            list(lanes.map(advance, trainers))

    return Contender(turn, lambda: _worst_error(trainers))


def _trainers(plan: Plan) -> list[Trainer]:
    ((family, jobs),) = plan.jobs.items()
    programs = memory.Programs(family, plan.spec)
    jobs = memory.cut_to_fit(programs, jobs)
    data = trainer.shared_data(programs.of(jobs[0].chunk))
    return [trainer.start_or_resume(job, programs.of(job.chunk), data) for job in jobs]


def _worst_error(trainers: list[Trainer]) -> float:
    return max(float(running.evaluate()["validation_error"].max()) for running in trainers)
