"""What the rest of jaxdrop may ask about a kind of target. `tasks.py` has each kind's answers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.errors import InputError, NoMeaning

Loss = Callable[[jax.Array, jax.Array], jax.Array]  # (outputs, targets) -> one value an example
Shape = tuple[int, ...]


class Decision(NamedTuple):
    """What averaged answers come to. The fields are those of `Prediction`."""

    labels: np.ndarray
    probabilities: np.ndarray
    spread: np.ndarray
    entropy: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """All that training, evaluation and the report need to know about a kind of target.

    Attributes:
        loss: What is minimised and reported, unless the model has its own.
        error: Likewise, which answers are wrong. Numbers have none, and get the RMSE.
        counted: `targets ->` which of them count. With it, `loss` and `error` may give a value for
            each target, and an example weighs as much as it has targets that count.
        answers: `outputs ->` probabilities, or values.
        log_probabilities: `outputs -> [..., classes]`, if the targets are classes.
        average: `[passes, ...] ->` the outputs whose answers are the mean of the passes'.
        decide: `(mean, spread) -> Decision`, from the answers of several passes.
        output_shape: `(shape of an example's targets, classes) ->` that of its outputs.
        metric: What a study is judged by, unless it says otherwise.
        guess: `(training targets, test targets) ->` the built-in metrics of a model that
            ignores its inputs.
        guessed: What such a model answers, for people.
        about: `number of outputs ->` the task, for people.
        refuses: Why a setting, or a `setting=value`, has no meaning here.
        model, learning_rate: The command's defaults; the rate is that of momentum.
        standardised: Whether targets are trained on with zero mean and unit variance.
        stratified: Whether a target is a class's name, whose proportions every split keeps.
        takes_ids: Whether inputs are ids, which are never scaled, and may come from a text.
        large_outputs: Whether a split's outputs are too many to hold. Then only the likeliest
            class is kept, and metrics are taken a block of examples at a time.
        perplexity: Whether `exp(loss)` is reported too.
    """

    loss: Loss
    error: Loss | None
    counted: Callable[[jax.Array], jax.Array] | None = None
    answers: Callable[[jax.Array], jax.Array]
    log_probabilities: Callable[[jax.Array], jax.Array] | None
    average: Callable[[jax.Array], jax.Array]
    decide: Callable[[np.ndarray, np.ndarray], Decision]
    output_shape: Callable[[Shape, int], Shape]
    metric: str
    guess: Callable[[np.ndarray, np.ndarray], dict[str, float]]
    guessed: str
    about: Callable[[int], str]
    refuses: Mapping[str, str]
    model: str = "mlp"
    learning_rate: float = 0.1
    standardised: bool = False
    stratified: bool = False
    takes_ids: bool = False
    large_outputs: bool = False
    perplexity: bool = False

    def predictions(self, outputs: jax.Array) -> jax.Array:
        """What `predict` gives, and a run saves."""
        return jnp.argmax(outputs, axis=-1) if self.large_outputs else self.answers(outputs)

    def sums(self, values: jax.Array, targets: jax.Array) -> jax.Array:
        """Over each example's targets that count. An example's one value stands for each."""
        assert self.counted
        if values.shape not in ((), targets.shape[:1], targets.shape):
            raise InputError(
                f"A loss, error or metric gives shape {values.shape} for targets of shape "
                f"{targets.shape}. Return one value an example, or one a target."
            )
        each = values[:, None] if values.ndim == 1 else values
        return jnp.where(self.counted(targets), each, 0).sum(axis=1, dtype=jnp.float32)

    def weighted(self, values: jax.Array, targets: jax.Array) -> jax.Array:
        """One value an example, whose plain mean is the mean over the batch's targets."""
        if self.counted is None:
            return values
        count = jnp.maximum(self.counted(targets).sum(), 1)
        return self.sums(values, targets) * (len(targets) / count)

    def refuse(self, setting: str) -> None:
        if setting in self.refuses:
            raise NoMeaning(f"{setting} cannot work here: {self.refuses[setting]}. Leave it out.")
