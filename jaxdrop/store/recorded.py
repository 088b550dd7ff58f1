"""A folder's recorded runs, as runs like those that it trained. The two are joined here."""

import dataclasses
from collections.abc import Collection

import numpy as np

from jaxdrop.store.manifest import RecordedMethod
from jaxdrop.store.points import Point, digest, identity
from jaxdrop.store.ranges import without_trial
from jaxdrop.store.run import Run
from jaxdrop.store.stored import StoredRuns


class _LastScores(dict):
    """The history of a recorded run, which has only one metric at its last epoch."""

    def __missing__(self, column: str) -> np.ndarray:
        return np.array([np.nan])


def with_recorded(stored: StoredRuns, arms: Collection[str]) -> tuple[list[Point], list[Run]]:
    """The folder's points and runs, followed by the recorded ones of these arms.

    A method gives only the seeds that the folder has not trained itself, and none if the folder
    means something else by its name.
    """
    points, runs, record = list(stored.points), list(stored.runs), stored.manifest.recorded
    if not record:
        return points, runs
    flops = {digest(m["point"]): m["flops"] for m in record["methods"] if m["flops"]}
    manifest = dataclasses.replace(
        stored.manifest, flops=stored.manifest.flops | flops, trivial=stored.trivial
    )
    for method in (method for method in record["methods"] if method["point"]["arm"] in arms):
        if _is_renamed(method, stored.points):
            continue
        point = method["point"]
        trained = {(r.seed, r.settings["trial"]) for r in runs if r.settings["arm"] == point["arm"]}
        scores, epoch = np.array(method["scores"], float), np.array([point["epochs"]])
        for trial in range(1, record["trials"] + 1):
            points.append(point | {"trial": trial})
            for seed, (validation, test) in zip(record["seeds"], scores[:, trial - 1], strict=True):
                if (seed, trial) in trained:
                    continue
                history = _LastScores(epoch=epoch, diverged=np.isnan([test]))
                history[f"validation_{record['metric']}"] = np.array([validation])
                history[f"test_{record['metric']}"] = np.array([test])
                run = Run(
                    settings=points[-1],
                    point=len(points) - 1,
                    seed=seed,
                    dataset=stored.name,
                    folder=stored.workdir,
                    manifest=manifest,
                    saved=None,
                    history=history,
                    source=method["source"],
                )
                runs.append(run)
    return points, runs


def _is_renamed(method: RecordedMethod, trained: list[Point]) -> bool:
    namesakes = (point for point in trained if point["arm"] == method["point"]["arm"])
    return any(identity(without_trial(p)) != identity(method["point"]) for p in namesakes)
