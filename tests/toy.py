"""A tiny problem and recipe, which compile quickly, for the tests of the sweep engine."""

import functools

import numpy as np

import jaxdrop as jd
from jaxdrop.core import streams
from jaxdrop.sweeps.program import Program
from jaxdrop.training import masking


@functools.cache
def data(seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(120) % 3
    x = rng.normal(size=(120, 4)) + 1.5 * np.eye(3, 4)[labels]
    return jd.Dataset.from_arrays(
        x[:60], labels[:60], x[90:], labels[90:], x_validation=x[60:90], y_validation=labels[60:90]
    )


def build(data, learning_rate=0.1, keep=0.8):
    return jd.Recipe(
        model=jd.softmax(data.features, data.num_classes),
        noise=jd.bernoulli(keep),
        optimizer=jd.momentum(learning_rate),
        batch_size=10,
    )


def sweep(workdir, rates=(0.05, 0.1), *, seeds=3, epochs=4, **options):
    points = jd.grid(learning_rate=rates)
    return jd.sweep(build, points, data(), seeds=seeds, epochs=epochs, workdir=workdir, **options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def plan(workdir, points=({},), *, build=build, dataset=None, seeds=1, epochs=1, **options):
    """What `sweep` would do, with nothing compiled or written."""
    plans = []
    jd.sweep(
        build,
        points,
        dataset or data(),
        seeds=seeds,
        epochs=epochs,
        workdir=workdir,
        on_plan=plans.append,
        dry_run=True,
        **options,
    )
    return plans[0]


def program(plan):
    """That of a plan's first job."""
    job = next(iter(plan.jobs.values()))[0]
    return Program(job.family, job.chunk, plan.spec)


def masks(state, recipe, batch_size):
    """Those that the state's next step draws."""
    key = streams.stream(state.key, streams.MASKS, state.step)
    return masking.draw(key, recipe.model, recipe.noise, state.params, batch_size)
