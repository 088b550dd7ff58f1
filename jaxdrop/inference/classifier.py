"""One run of a sweep as a model for new, raw examples."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop import limits
from jaxdrop.core import streams, trees
from jaxdrop.core.tasks import TASKS, named
from jaxdrop.data import text
from jaxdrop.data.dataset import Dataset, Split
from jaxdrop.data.preprocessing import Preprocessing
from jaxdrop.data.targets import check_ids
from jaxdrop.errors import InputError
from jaxdrop.inference.prediction import Prediction, averaged, joined
from jaxdrop.settings import build as built_in
from jaxdrop.settings.values import is_file
from jaxdrop.store import fitted
from jaxdrop.store.points import Point
from jaxdrop.store.run import Run
from jaxdrop.sweeps.points import traced_values
from jaxdrop.sweeps.signature import libraries, of_evaluation, trace_forward
from jaxdrop.sweeps.spec import Build, settings_for
from jaxdrop.training.evaluation import answers, predict
from jaxdrop.training.fit import with_task
from jaxdrop.training.step import Recipe, TrainState, init_state

_SAMPLES = 50
_HELD_OUTPUTS = 2**23  # Of a block of examples, where all their outputs would be too many.

Passes = Callable[[Any, jax.Array | None], Iterator[np.ndarray]]  # (examples, key) -> answers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classifier:
    """Trained weights with their preprocessing and class names. `load_classifier` makes it.

    Attributes:
        classes: The names of the probabilities' columns. Regression has none.
        columns: The names of the columns that it needs, if the data had any.
        state, recipe: For the pure functions. The state has no velocities.
        preprocessing: Turns raw examples into what the pure functions take.
        features: How many the model takes. A fold's own may be fewer; the rest are zeros.
        target_names, vocabulary: As in `Dataset`.
    """

    classes: tuple[str, ...]
    columns: tuple[str, ...]
    state: TrainState
    recipe: Recipe
    preprocessing: Preprocessing
    features: int
    target_names: tuple[str, ...] = ()
    vocabulary: int = 0

    def predict(
        self, x: Any, *, key: jax.Array | None = None, samples: int | None = None
    ) -> Prediction:
        """Answers for raw examples: by the mean mask, or with a key by `samples` noisy passes.

        `samples` is 50 by default. The columns of a DataFrame are picked by name, if the
        training data had names.
        """
        return self.averaged(
            lambda x, key: self.passes(self.preprocessing(x), key, samples), x, key
        )

    def averaged(self, passes: Passes, x: Any, key: jax.Array | None) -> Prediction:
        """Of the passes of this model, or of several like it."""
        task = named(self.recipe.task)
        if not task.large_outputs:
            return averaged(passes(x, key), self.classes, task, self.target_names)
        x = self.preprocessing(x)
        if self.vocabulary:
            check_ids(x, "x")
        size = max(_HELD_OUTPUTS // (self.features * len(self.classes)), 1)
        blocks = []
        for start in range(0, len(x), size):
            own_key = None if key is None else jax.random.fold_in(key, start)
            blocks.append(averaged(passes(x[start : start + size], own_key), self.classes, task))
        found = joined(blocks)
        if (lost := np.isnan(found.probabilities).any(axis=1)).any():
            raise InputError(
                f"The model has no answer for row {lost.argmax()} (counted from 0), which holds "
                f"ids up to {x[lost.argmax()].max():.0f}. Give only ids that it has embeddings for."
            )
        return found

    def windows(self, path: Path) -> np.ndarray:
        """A text file as examples for a model that was trained on one."""
        alphabet = self.preprocessing.alphabet
        ids = text.ids_of(text.read_text(path), alphabet, path.name)
        return text.windows(ids, self.features, len(alphabet))

    def passes(self, rows: np.ndarray, key: jax.Array | None, samples: int | None) -> Iterator:
        if key is None and samples is not None:
            raise InputError("samples counts noisy passes, which need a key. Pass key= too.")
        if samples is not None and samples < 1:
            raise InputError(f"samples is {samples}. Give a positive whole number.")
        limits.check(samples or 1, limits.SAMPLES, "samples", "Use fewer.")
        x = jnp.pad(rows, ((0, 0), (0, self.features - rows.shape[1])))
        for pass_key in [None] if key is None else jax.random.split(key, samples or _SAMPLES):
            found = np.asarray(jax.jit(answers)(self.state, self.recipe, x, pass_key))
            if self.classes and found.ndim == 1:
                found = np.stack([1 - found, found], axis=-1)
            yield self.preprocessing.own_units(found)

    def with_run(self, run: Run) -> "Classifier":
        """The same recipe, with the weights of another seed."""
        if run.status == "diverged":
            raise InputError(f"Seed {run.seed} diverged in epoch {run.epoch}. Pick another run.")
        like = {"params": self.state.params, "buffers": self.state.buffers}
        saved = trees.flatten({"params": run.params, "buffers": run.buffers})
        if _shapes(trees.flatten(like)) != _shapes(saved):
            raise _another_model()
        weights = jax.tree.map(jnp.asarray, trees.unflatten(like, saved))
        # Started anew, so that a schedule-free rule takes these for its evaluation weights.
        weights["opt_state"] = self.recipe.optimizer.init(weights["params"])
        key = streams.seed_root(jnp.uint32(run.seed))
        return dataclasses.replace(
            self,
            state=self.state.replace(**weights, step=jnp.int32(run.step), key=key),
            preprocessing=fitted.load(run.fitted_path, run.manifest),
        )


def load_classifier(
    run: Run, build: Build | None = None, *, model: str | None = None, trick: str | None = None
) -> Classifier:
    """Rebuilds a run's model, for classes or for regression, around its saved weights.

    Give the sweep's `build` if it was yours, or the `model` and `trick` (`"FILE.py:NAME"`) if the
    command had them: a folder alone never makes jaxdrop import code.
    """
    if not isinstance(run, Run):
        raise InputError(f"{run!r} is not a run. Pick one: load_results(workdir).run(seed=1).")
    manifest = run.manifest
    settings = {k: v for k, v in run.settings.items() if k != "trial" or not manifest.searched}
    if build is None and manifest.build_version != built_in.BUILD_VERSION:
        raise InputError("This run came from your own build. Pass it: load_classifier(run, build).")
    files = {} if build else _named_files(settings, {"model": model, "trick": trick})
    if build and (model or trick):
        raise InputError("This run came from your own build. Leave model= and trick= out.")
    build, data = build or built_in.build, _blank_data(run)
    settings = settings_for(build, settings | files)
    if files:
        _check_unchanged(run, build, settings, data)
    # The saved weights are the scored ones already.
    recipe = dataclasses.replace(with_task(build(data, **settings), data), scored_params=None)
    state = init_state(jax.random.key(run.seed), recipe)
    classes = data.classes
    if classes and jax.eval_shape(predict, state, recipe, data.train.x[:1]).ndim == 1:
        classes = _two_sides(recipe, classes)
    blank = Classifier(
        classes=classes,
        columns=tuple(column.name for column in data.preprocessing.encoding),
        state=state,
        recipe=recipe,
        preprocessing=data.preprocessing,
        features=data.features,
        target_names=data.target_names,
        vocabulary=data.vocabulary,
    )
    return blank.with_run(run)


def _named_files(settings: Point, given: dict[str, str | None]) -> Point:
    """The files that the user named in place of the run's, which are needed if it had any."""
    for name, spec in given.items():
        if is_file(settings.get(name)) and spec is None:
            raise InputError(
                f"This run's {name} came from {settings[name]!r}, and a folder never makes jaxdrop "
                f"import code. If you trust the file, name it with --{name} ({name}=)."
            )
        if spec is not None and not is_file(settings.get(name)):
            raise InputError(
                f"This run's {name} did not come from a file. Leave --{name} ({name}=) out."
            )
    return {name: spec for name, spec in given.items() if spec}


def _check_unchanged(run: Run, build: Build, settings: Point, data: Dataset) -> None:
    """Traces what evaluation uses, as the sweep did, and looks for it in the folder."""
    manifest, found = run.manifest, []
    chunks = (c for c in manifest.chunks if run.saved and c.path(run.folder) == run.saved.path)
    signatures = [s for s in manifest.signatures.values() if s["libraries"] == libraries()]
    if not (signatures and (chunk := next(chunks, None))):
        return

    def look(data: Dataset, traced: Point) -> None:
        recipe = build(data, **settings | traced)
        state = init_state(jax.random.key(0), recipe).replace(lead=None)
        found.append(
            (trace_forward(recipe.model, state, data).signature, of_evaluation(recipe, state))
        )

    jax.eval_shape(look, data, jax.tree.map(np.float32, traced_values(settings, chunk.compiled_in)))
    if found[0] not in {(s["model"], s["evaluation"]) for s in signatures}:
        raise _another_model()


def _shapes(leaves: dict[str, Any]) -> dict[str, tuple]:
    return {name: leaf.shape for name, leaf in leaves.items()}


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
