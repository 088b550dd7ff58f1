"""A tiny problem and recipe, which compile quickly, for the tests of the sweep engine."""

import functools

import numpy as np

import jaxdrop as jd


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
