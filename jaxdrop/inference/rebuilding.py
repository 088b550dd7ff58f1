"""One run's model, rebuilt around its saved weights."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop import limits
from jaxdrop.core import streams, trees
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.dataset import Dataset, Split
from jaxdrop.data.preprocessing import Preprocessing
from jaxdrop.errors import InputError
from jaxdrop.settings import build as built_in
from jaxdrop.settings.methods import stack_of
from jaxdrop.settings.values import files_in
from jaxdrop.store import fitted
from jaxdrop.store.formats import LATER_SETTINGS
from jaxdrop.store.points import Point
from jaxdrop.store.run import Run
from jaxdrop.sweeps.asked import traced_values
from jaxdrop.sweeps.signature import libraries, of_evaluation, of_program
from jaxdrop.sweeps.spec import Build, settings_for
from jaxdrop.training.data_checks import trace_forward, with_task
from jaxdrop.training.evaluation import answers, predict
from jaxdrop.training.step import Recipe, TrainState, init_state

_SAMPLES = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rebuilt:
    """Trained weights, with their preprocessing and class names.

    Attributes:
        classes: The names of the probabilities' columns. Regression has none.
        columns: The names of the columns that it needs, if the data had any.
        state, recipe: For the pure functions. The state has no velocities.
        preprocessing: Turns raw examples into what the pure functions take.
        features: How many the model takes. A fold's own may be fewer; the rest are zeros.
    """

    classes: tuple[str, ...]
    columns: tuple[str, ...]
    state: TrainState
    recipe: Recipe
    preprocessing: Preprocessing
    features: int

    def passes(self, rows: np.ndarray, key: jax.Array | None, samples: int | None) -> Iterator:
        """The answers for preprocessed rows: by the mean mask, or with a key by noisy passes."""
        if samples is not None and samples < 1:
            raise InputError(f"samples is {samples}. Give a positive whole number.")
        limits.check(samples or 1, limits.SAMPLES, "samples", "Use fewer.")
        x = jnp.pad(rows, ((0, 0), (0, self.features - rows.shape[1])))
        for pass_key in [None] if key is None else jax.random.split(key, samples or _SAMPLES):
            found = np.asarray(jax.jit(answers)(self.state, self.recipe, x, pass_key))
            if self.classes and found.ndim == 1:
                found = np.stack([1 - found, found], axis=-1)
            yield self.preprocessing.own_units(found)

    def with_run(self, run: Run) -> "Rebuilt":
        """The same recipe, with the weights of another seed."""
        if run.status == "diverged":
            raise InputError(f"Seed {run.seed} diverged in epoch {run.epoch}. Pick another run.")
        like = {"params": self.state.params, "buffers": self.state.buffers}
        saved = trees.flatten({"params": run.params, "buffers": run.buffers})
        if jax.tree.map(np.shape, trees.flatten(like)) != jax.tree.map(np.shape, saved):
            raise _another_model()
        weights = jax.tree.map(jnp.asarray, trees.unflatten(like, saved))
        # Started anew, so that a schedule-free rule takes these for its evaluation weights.
        weights["opt_state"] = self.recipe.optimizer.init(weights["params"])
        weights["scored_buffers"] = {}  # The saved buffers are the scored ones already.
        key = streams.seed_root(jnp.uint32(run.seed))
        return dataclasses.replace(
            self,
            state=self.state.replace(**weights, step=jnp.int32(run.step), key=key),
            preprocessing=fitted.load(run.fitted_path, run.manifest),
        )


def rebuild(run: Run, build: Build | None, model: str | None, trick: str | None) -> Rebuilt:
    manifest = run.manifest
    settings = {k: v for k, v in run.settings.items() if k != "trial" or not manifest.searched}
    if build is None and manifest.build_version != built_in.BUILD_VERSION:
        raise InputError("This run came from your own build. Pass it: load_classifier(run, build).")
    files = {} if build else _named_files(settings, {"model": model, "trick": trick})
    if build and (model or trick):
        raise InputError("This run came from your own build. Leave model= and trick= out.")
    settings = settings if build else LATER_SETTINGS | settings
    build, data = build or built_in.build, _blank_data(run)
    settings = settings_for(build, settings | files)
    if files or build is not built_in.build:
        _check_unchanged(run, build, settings, data)
    # The saved weights are the scored ones already.
    recipe = dataclasses.replace(with_task(build(data, **settings), data), scored_params=None)
    if manifest.format_version < 4 and recipe.noise:  # A noise then scaled alike at every site.
        sites = tuple(dataclasses.replace(site, keep=None) for site in recipe.model.sites)
        recipe = dataclasses.replace(recipe, model=dataclasses.replace(recipe.model, sites=sites))
    state = init_state(jax.random.key(run.seed), recipe)
    classes = data.classes
    if classes and jax.eval_shape(predict, state, recipe, data.train.x[:1]).ndim == 1:
        classes = _two_sides(recipe, classes)
    blank = Rebuilt(
        classes=classes,
        columns=tuple(column.name for column in data.preprocessing.encoding),
        state=state,
        recipe=recipe,
        preprocessing=data.preprocessing,
        features=data.features,
    )
    return blank.with_run(run)


def _named_files(settings: Point, given: dict[str, str | None]) -> Point:
    """The run's model and tricks, with the files that the user named in place of its own."""
    found = {}
    for name, named in given.items():
        had, own = files_in(settings.get(name)), files_in(named)
        if had and len(own) != len(had):
            raise InputError(
                f"This run's {name} came from {'+'.join(had)!r}, and a folder never makes jaxdrop "
                f"import code. If you trust the file, add --{name}=FILE.py:NAME ({name}=)."
            )
        if named and not had:
            raise InputError(
                f"This run's {name} did not come from a file. Leave --{name} ({name}=) out."
            )
        if had:
            stand_ins = dict(zip(had, own, strict=True))
            found[name] = "+".join(stand_ins.get(spec, spec) for spec in stack_of(settings[name]))
    return found


def _check_unchanged(run: Run, build: Build, settings: Point, data: Dataset) -> None:
    """Traces what evaluation uses, as the sweep did, and looks for it in the folder."""
    manifest, found = run.manifest, []
    chunks = (c for c in manifest.chunks if run.saved and c.path(run.folder) == run.saved.path)
    signatures = [s for s in manifest.signatures.values() if s["libraries"] == libraries()]
    if not (signatures and (chunk := next(chunks, None))):
        return

    def look(data: Dataset, traced: Point) -> None:
        recipe = build(data, **settings | traced)
        state = init_state(jax.random.key(0), recipe)
        found.append(
            (of_program(trace_forward(recipe.model, state, data)), of_evaluation(recipe, state))
        )

    jax.eval_shape(look, data, jax.tree.map(np.float32, traced_values(settings, chunk.static)))
    if found[0] not in {(s["model"], s["evaluation"]) for s in signatures}:
        raise _another_model()


def _another_model() -> InputError:
    return InputError(
        "That is another model than this run had. Pass the original build or file; the folder's "
        "source/ has a copy."
    )


def _two_sides(recipe: Recipe, classes: tuple[str, ...]) -> tuple[str, str]:
    positive = int(jnp.argmax(recipe.model.is_positive(jnp.arange(len(classes)))))
    rest = classes[1 - positive] if len(classes) == 2 else f"not {classes[positive]}"
    return rest, classes[positive]


def _blank_data(run: Run) -> Dataset:
    """The study's data with zeros for examples, which is all that `build` saw under the trace."""
    about = run.manifest.data
    features = int(np.prod(about.example_shape))
    kind = np.float32 if TASKS[about.task].standardised else np.int32

    def zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
        return np.broadcast_to(np.zeros((), dtype), shape)

    sizes = about.sizes | {"train": run.settings.get("train_size") or about.sizes["train"]}
    splits: Any = {
        name: Split(zeros((n, features), np.float32), zeros((n, *about.target_shape), kind))
        for name, n in sizes.items()
    }
    return Dataset(
        **splits,
        preprocessing=fitted.load(run.fitted_path, run.manifest),
        name=about.name,
        task=about.task,
        classes=tuple(about.classes),
        example_shape=tuple(about.example_shape),
        columns=tuple(about.columns),
        target_names=tuple(about.target_names),
        vocabulary=about.vocabulary,
    )
