"""jaxdrop's contenders. All take their plan from the flags of `jaxdrop run`."""

import dataclasses
import queue
import threading
from pathlib import Path
from typing import Any

from experiments.benchmarks.work import Contender, Work
from jaxdrop.cli.commands import make_request
from jaxdrop.cli.flags import parse
from jaxdrop.settings.build import KEEPS
from jaxdrop.sweeps.cohort import Cohort
from jaxdrop.sweeps.plan import Plan, planned
from jaxdrop.sweeps.program import EVERYWHERE
from jaxdrop.sweeps.request import Request


def request_for(work: Work, *flags: str) -> Request:
    model = f"--hidden={'/'.join(map(str, work.hidden))}" if work.hidden else "--model=softmax"
    rates = f"--learning_rate={','.join(map(str, work.rates))}"
    arguments = ["--dataset=mnist", "--epochs=100", model, rates, f"--num_seeds={work.seeds}"]
    return make_request(parse("run", [*arguments, *flags]))


def command(work: Work, folder: Path) -> Contender:
    """The command's whole loop, checkpoints included, paused after each epoch."""
    request = request_for(work, "--eval_every=100")
    go: queue.Queue[bool] = queue.Queue()
    done: queue.Queue[Any] = queue.Queue()
    state = {"work": 0.0, "epochs": 0}

    def train() -> None:
        with planned(request, folder) as plan:
            epoch = work.runs * plan.jobs[0].family.epoch_cost

            def progress(cost: float) -> None:
                state["work"] += cost
                if state["work"] > epoch * (state["epochs"] + 1 - 1e-9):
                    state["epochs"] += 1
                    done.put(None)
                    go.get()

            go.get()
            plan.carry_out(progress=progress)

    def turn() -> None:
        go.put(True)
        done.get(timeout=600)

    threading.Thread(target=train, daemon=True).start()
    # Its latest checkpoint is what a resumed sweep would start from.
    return Contender(turn, lambda: _worst_error(_cohorts(request, folder)))


def chunks(work: Work, folder: Path, *flags: str) -> Contender:
    """The command's own chunks and programs, taking turns so that every run advances."""
    request = request_for(work, *flags)
    if "--keep=1" in flags:  # Compiled in, so that "no dropout" really draws no masks.
        request = dataclasses.replace(request, static=KEEPS)
    cohorts = _cohorts(request, folder)

    def turn() -> None:
        for cohort in cohorts:
            left = work.steps
            while left:
                left -= cohort.train(left)

    return Contender(turn, lambda: _worst_error(cohorts))


def _cohorts(request: Request, folder: Path) -> list[Cohort]:
    plan = Plan(request, folder)
    (job,) = plan.jobs
    chunks = job.recorded + plan.cut(job.family, job.loose)
    program = plan.program(job.family, chunks[0])
    data = program.place(job.family.data, EVERYWHERE)
    return [Cohort(program, c, plan.manifest.settings, data, c.path(folder)) for c in chunks]


def _worst_error(cohorts: list[Cohort]) -> float:
    return max(float(cohort.evaluate()["validation_error"].max()) for cohort in cohorts)
