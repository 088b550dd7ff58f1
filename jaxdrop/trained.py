"""A sweep's run as a classifier for new, raw examples."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxdrop.data.dataset import Dataset, Split
from jaxdrop.data.preprocessing import Preprocessing
from jaxdrop.errors import InputError
from jaxdrop.results.files import flatten, load_rows, unflatten
from jaxdrop.results.folder import PREPROCESSING
from jaxdrop.results.manifest import Manifest
from jaxdrop.results.run import Run
from jaxdrop.settings import build as built_in
from jaxdrop.sweeps.family import Build, ignored_by
from jaxdrop.training.evaluation import predict
from jaxdrop.training.recipe import Recipe, init_state
from jaxdrop.training.state import TrainState


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction:
    """Answers for a batch of examples.

    Attributes:
        labels: `[examples]`, the name of the likeliest class.
        probabilities: `[examples, classes]`.
        spread: Their standard deviation over Monte-Carlo passes; zero for the mean mask.
        entropy: `[examples]`, of the probabilities, in nats.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    spread: np.ndarray
    entropy: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classifier:
    """Trained weights with their preprocessing and class names. `load_classifier` makes it.

    Attributes:
        classes: The names of the probabilities' columns.
        columns: The features' names, if the data had any.
        state, recipe: For the pure functions. The state has no velocities.
        preprocessing: Turns raw examples into what the pure functions take.
    """

    classes: tuple[str, ...]
    columns: tuple[str, ...]
    state: TrainState
    recipe: Recipe
    preprocessing: Preprocessing

    def predict(
        self, x: Any, *, key: jax.Array | None = None, samples: int | None = None
    ) -> Prediction:
        """Classifies raw examples: by the mean mask, or with a key by `samples` noisy passes.

        `samples` is 50 by default. The columns of a DataFrame are picked by name, if the
        training data had names.
        """
        if self.columns and hasattr(x, "columns"):
            x = x.rename(columns=lambda name: str(name).strip())
            if missing := [name for name in self.columns if name not in x.columns]:
                raise InputError(f"x lacks the column {missing[0]!r}. Give every training feature.")
            x = x[list(self.columns)]
        if key is None and samples is not None:
            raise InputError("samples counts noisy passes, which need a key. Pass key= too.")
        if samples is not None and samples < 1:
            raise InputError(f"samples is {samples}. Give a positive whole number.")
        rows = jnp.asarray(self.preprocessing(x))
        one_pass = jax.jit(predict)
        keys = [None] if key is None else jax.random.split(key, samples or 50)
        passes = np.stack([one_pass(self.state, self.recipe, rows, key=key) for key in keys])
        if passes.ndim == 2:
            passes = np.stack([1 - passes, passes], axis=-1)
        probabilities = passes.mean(axis=0)
        return Prediction(
            labels=np.array(self.classes)[probabilities.argmax(axis=1)],
            probabilities=probabilities,
            spread=passes.std(axis=0),
            entropy=np.asarray(jax.scipy.special.entr(probabilities).sum(axis=1)),
        )


def load_classifier(run: Run, build: Build | None = None) -> Classifier:
    """Rebuilds a run's model around its saved weights. Give the sweep's `build` if it was yours."""
    if not isinstance(run, Run):
        raise InputError(f"{run!r} is not a run. Pick one: load_results(workdir).run(seed=1).")
    manifest = Manifest.load(run.folder)
    if build is None and manifest.build_version != built_in.BUILD_VERSION:
        raise InputError("This run came from your own build. Pass it: load_classifier(run, build).")
    if run.status == "diverged":
        raise InputError(f"Seed {run.seed} diverged in epoch {run.epoch}. Pick another run.")
    build = build or built_in.build
    data = _blank_data(manifest, run)
    recipe = build(data, **{k: v for k, v in run.settings.items() if k not in ignored_by(build)})
    fresh = init_state(jax.random.key(run.seed), recipe)
    saved = flatten(run.params)
    if {k: v.shape for k, v in flatten(fresh.params).items()} != {
        k: v.shape for k, v in saved.items()
    }:
        raise InputError("build makes another model than this run had. Pass the original build.")
    params = jax.tree.map(jnp.asarray, unflatten(fresh.params, saved))
    classes = data.classes
    if jax.eval_shape(predict, fresh, recipe, data.train.x[:1]).ndim == 1:
        classes = _two_sides(recipe, classes)
    return Classifier(
        classes=classes,
        columns=data.columns,
        state=fresh.replace(params=params, step=jnp.int32(run.step)),
        recipe=recipe,
        preprocessing=data.preprocessing,
    )


def _two_sides(recipe: Recipe, classes: tuple[str, ...]) -> tuple[str, str]:
    """The positive class is the one for which a positive logit is not an error."""
    positive = int(jnp.argmin(recipe.model.error(jnp.ones(len(classes)), jnp.arange(len(classes)))))
    rest = classes[1 - positive] if len(classes) == 2 else f"not {classes[positive]}"
    return rest, classes[positive]


def _blank_data(manifest: Manifest, run: Run) -> Dataset:
    """The study's data with zeros for examples, which is all that `build` saw under the trace."""
    about = manifest.data
    fitted = {name: array[0] for name, array in load_rows(run.folder / PREPROCESSING).items()}

    def zeros(shape: tuple[int, ...], dtype: type) -> ArrayLike:
        return np.broadcast_to(np.zeros((), dtype), shape)

    sizes = about["sizes"] | {"train": run.settings.get("train_size") or about["sizes"]["train"]}
    splits = {
        split: Split(zeros((size, len(fitted["offset"])), np.float32), zeros((size,), np.int32))
        for split, size in sizes.items()
    }
    return Dataset(
        **splits,
        preprocessing=Preprocessing(**fitted, scale=about["scale"], center=about["center"]),
        name=about["name"],
        classes=tuple(about["classes"]),
        example_shape=tuple(about["example_shape"]),
        columns=tuple(about["columns"]),
    )
