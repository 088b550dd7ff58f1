"""The built-in `build`. It enters the sweep by the same door as a user's."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxdrop.choices import SPLIT_KEEP
from jaxdrop.core import checks, noise, objectives, transforms, updates
from jaxdrop.core.masked import freeze_dropped
from jaxdrop.core.matched import matched_momentum
from jaxdrop.core.mlp import logistic, mlp, softmax
from jaxdrop.core.model import Model
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.dataset import Dataset
from jaxdrop.errors import InputError, NoMeaning, check_choice, warn
from jaxdrop.settings import model_settings, tricks, user_files
from jaxdrop.settings.values import BUILT_IN_MODELS, TRANSFORMER, files_in, is_file
from jaxdrop.store.points import Point
from jaxdrop.store.ranges import ranges_in
from jaxdrop.training.fast_paths import with_fastest_step
from jaxdrop.training.loop import steps_per_epoch
from jaxdrop.training.probes import PROBES
from jaxdrop.training.step import Recipe

BUILD_VERSION = "jaxdrop run"
Settings = types.SimpleNamespace  # A point's, with its floats traced.
KEEPS = ("keep", "input_keep", "hidden_keep")
# The float settings that do nothing at these values.
OFF: Point = {"noise_window": [0, 1]}
OFF |= dict.fromkeys(("label_smoothing", "mixup", "adversarial", "virtual_adversarial"), 0)


def build(data: Dataset, *, epochs: int, train_size: int | None = None, **settings: Any) -> Recipe:
    recipe, available = before_tricks(data, epochs=epochs, train_size=train_size, **settings)
    return with_fastest_step(tricks.apply(settings["trick"], recipe, available))


def before_tricks(data: Dataset, **settings: Any) -> tuple[Recipe, dict[str, Any]]:
    """The recipe that the built-in settings make, and what a trick can ask for."""
    s, data = Settings(**settings), data.for_training_alone()
    task = TASKS[data.task]
    for name in [f"model={s.model}", *(k for k in settings if not checks.is_zero(settings[k]))]:
        task.refuse(name)
    steps, model = s.epochs * steps_per_epoch(len(data.train.x), s.batch_size), _model(s, data)
    shifted = transforms.shift(s.shift, data) if s.shift else None
    mixed = None if checks.is_zero(s.mixup) else transforms.mixup(s.mixup)
    stepped = not all(map(checks.is_zero, (s.adversarial, s.virtual_adversarial)))
    if model.integer_inputs and (shifted or mixed or stepped):
        raise NoMeaning(
            "the model takes ids, which mixup, shift and the adversarial steps cannot move."
        )
    objective = objectives.adversarial(s.adversarial, objectives.label_smoothing(s.label_smoothing))
    recipe = Recipe(
        model=model,
        noise=_noise(s, model, steps),
        optimizer=_optimizer(s, steps),
        batch_size=s.batch_size,
        transform=transforms.chain([shifted, mixed]),
        objective=objectives.virtual_adversarial(s.virtual_adversarial, objective),
        task=data.task,
    )
    supplied = {"keep": _keep(s), "data": data, "steps": steps, "rate_at": _rate_at(s, steps)}
    return recipe, settings | supplied


def recording(metric: str | None, track: Sequence[str]) -> Callable[..., Recipe]:
    """`build`, with the metric that `FILE.py:NAME` names, and with these probes."""
    metrics = {spec.rpartition(":")[2]: _function(spec, "metric") for spec in files_in(metric)}
    probes = {}
    for spec in track:
        name = spec.rpartition(":")[2]
        if name in probes:
            raise InputError(f"--track names {name} twice. Give each probe a name of its own.")
        if not is_file(spec):
            check_choice("probe", spec, [*PROBES, "FILE.py:NAME"])
        probes[name] = _function(spec, "probe") if is_file(spec) else PROBES[name]

    @functools.wraps(build)
    def with_records(data: Dataset, **settings: Any) -> Recipe:
        recipe = build(data, **settings)
        return dataclasses.replace(
            recipe, metrics={**recipe.metrics, **metrics}, probes={**recipe.probes, **probes}
        )

    return with_records if metrics or probes else build


def _function(spec: str, kind: str) -> Callable:
    if not callable(function := user_files.load(spec)):
        form = "(outputs, targets), or a Metric" if kind == "metric" else "(state, recipe, batch)"
        raise InputError(f"{spec} is no {kind}. Name a function of {form}.")
    return function


def static_settings(points: Sequence[Point]) -> Callable[[Point], list[str]]:
    """Which of a point's floats are compiled in.

    A trick that its arm leaves off throughout is compiled in, so that it costs nothing. So are
    keeps that fix a shape, or that spare a model its masks. But an MLP's masks cost so little that
    keep=1 is better off sharing the program of a neighbour with dropout, if it has one.
    """
    used = {(p["arm"], name) for p in points for name, value in OFF.items() if p[name] != value}

    def program(p: Point) -> tuple:
        words = (p[name] for name in ("trick", "optimizer", "noise", "mask_per", "batch_norm"))
        return *words, p["max_norm"] is None, *((p["arm"], name) in used for name in OFF)

    # A module may need a plain number, as `Dropout` does, so only what is searched is traced.
    of_models = {model: model_settings.settings_of(model) for model in {p["model"] for p in points}}
    searched = {name.partition("/")[0] for p in points for name in ranges_in(p)}
    dropping = {program(p) for p in points if p["keep"] != 1}

    def static(point: Point) -> list[str]:
        shares = point["model"] == "mlp" and program(point) in dropping
        noiseless = not shares and 1 in (point["keep"], point["input_keep"])
        keeps = KEEPS if noiseless or point["noise"] == "fixed_count" else ()
        fixed = of_models[point["model"]].keys() - searched - set(tricks.OF_AN_OPTIMISER)
        return [*keeps, *fixed, *(name for name in OFF if (point["arm"], name) not in used)]

    return static


def respell(point: Point) -> Point:
    """An MLP's one keep as two, so that `keep=1` shares the program of an arm with dropout."""
    if point["model"] != "mlp" or not isinstance(point["keep"], float):
        return point
    if point["noise"] == "fixed_count" or point["trick"]:  # These may see the difference.
        return point
    return point | {"keep": None} | dict.fromkeys(SPLIT_KEEP, point["keep"])


def site_keeps(point: Point) -> list[Any]:
    """A built-in model's, whichever flags gave them."""
    hidden, keep = len(point["hidden"] or ()), point["keep"]
    if keep is None:
        return [point["input_keep"]] + [point["hidden_keep"]] * hidden
    return keep if isinstance(keep, list) else [keep] * (1 + hidden)


def _keep(s: Settings) -> Any:
    """None where a Flax model is left to drop at its own rates."""
    return site_keeps(vars(s)) if s.keep is None and s.model in BUILT_IN_MODELS else s.keep


def _transformer(s: Settings, data: Dataset) -> Model:
    from jaxdrop.flax.adapter import from_flax  # NNX takes a while to import.
    from jaxdrop.flax.transformer import Transformer

    if not data.vocabulary:
        raise InputError(
            "The transformer takes whole ids, [examples, length], and these inputs are not. Give "
            "a model of your own: --model=FILE.py:NAME."
        )
    if s.batch_norm:
        raise NoMeaning("batch_norm cannot work here: the transformer has LayerNorm. Leave it out.")
    if s.update == "masked":
        raise NoMeaning(
            "the masked update cannot work here: the transformer does not say which weights a "
            "dropped unit idles. Leave it out."
        )
    activation = getattr(jax.nn, s.activation)
    module = Transformer(data.vocabulary, data.num_classes, tuple(s.hidden), activation)
    return from_flax(module, np.zeros((1, data.features), np.int32))


def _model(s: Settings, data: Dataset) -> Model:
    if s.model == TRANSFORMER:
        return _transformer(s, data)
    if s.model not in BUILT_IN_MODELS:
        from jaxdrop.settings.model_file import model_from_file  # NNX takes a while to import.

        return model_from_file(s.model, data, vars(s))
    options = {} if s.init_scale is None else {"init": jax.nn.initializers.normal(s.init_scale)}
    inputs, outputs = data.features, data.num_classes
    return {
        "mlp": lambda: mlp(
            (inputs, *s.hidden, outputs),
            activation=s.activation,
            batch_norm=s.batch_norm,
            **options,
        ),
        "softmax": lambda: softmax(inputs, outputs, **options),
        "linear": lambda: softmax(inputs, outputs, **options),
        "logistic": lambda: logistic(
            inputs, positive_class=data.classes.index(s.positive_class), **options
        ),
    }[s.model]()


def _noise(
    s: Settings, model: Model, steps: int
) -> noise.Noise | Callable[[jax.Array], noise.Noise] | None:
    throughout = not checks.is_traced(s.noise_window) and s.noise_window == [0, 1]
    own_keeps = [site.keep for site in model.sites if site.keep is not None]
    keep = _keep(s)
    if keep is None:  # A file's model drops at its own rates, whatever kind of noise it gets.
        if throughout and (s.noise, s.mask_per) == ("bernoulli", "example"):
            return None
        if not own_keeps or s.noise == "dropconnect":
            raise InputError(f"{s.model} has no rates of its own for this noise. Give a keep.")
        keep = own_keeps
    elif getattr(model.forward, "unreached_noise", False):
        warn(
            f"{s.model} also drops or draws by itself, where no keep reaches, so even keep=1 "
            "leaves that on. Use only Dropout layers, or only jaxdrop.Mask layers."
        )
    if not own_keeps and all(isinstance(k, float) and k == 1 for k in jax.tree.leaves(keep)):
        return None
    constant = {
        "bernoulli": functools.partial(noise.bernoulli, per=s.mask_per, scaling=s.scaling),
        "fixed_count": functools.partial(noise.fixed_count, per=s.mask_per, scaling=s.scaling),
        "gaussian": functools.partial(noise.gaussian, per=s.mask_per),
        "dropconnect": functools.partial(noise.dropconnect, scaling=s.scaling),
    }[s.noise](keep)
    if throughout:
        return constant
    # Less a half, so that float32's rounding cannot move an end that falls on a step.
    start, stop = (jax.numpy.maximum(share * steps - 0.5, 0) for share in s.noise_window)
    return noise.windowed(constant, start, stop)


def _rate_at(s: Settings, steps: int) -> Callable[[jax.Array], jax.Array]:
    shape = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, steps),
        "linear": optax.linear_schedule(1.0, 0.0, steps),
        "exponential": updates.exponential_decay(1.0, steps),
    }[s.schedule]
    return lambda step: s.learning_rate * shape(step)


def _optimizer(s: Settings, steps: int) -> optax.GradientTransformation:
    decay = s.momentum
    if s.final_momentum is not None:
        decay = updates.momentum_ramp(s.momentum, s.final_momentum, steps)
    forms = {form: s.momentum_form == form for form in ("nesterov", "damped")}
    kinds: dict[str, Callable] = {
        "momentum": functools.partial(updates.momentum, **forms),
        "adamw": updates.adamw,
    }
    kind = kinds[s.optimizer]
    if s.update == "matched":
        kind = functools.partial(matched_momentum, keep=site_keeps(vars(s)), damped=forms["damped"])
    rule = kind(_rate_at(s, steps), decay, weight_decay=s.weight_decay)
    if s.update == "masked":
        rule = freeze_dropped(rule)
    return rule if s.max_norm is None else optax.chain(rule, updates.max_norm(s.max_norm))
