"""Arms, crossed with axes and given their ranges, as the points of a sweep."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxdrop import limits
from jaxdrop.choices import SPLIT_KEEP
from jaxdrop.core.matched import matched_momentum
from jaxdrop.core.tasks import TASKS
from jaxdrop.data.dataset import Dataset
from jaxdrop.data.targets import class_name
from jaxdrop.errors import InputError, check_choice, warn
from jaxdrop.settings import methods, model_settings, tricks
from jaxdrop.settings.arms import Axes, Texts, check_names, parse_axis, parse_level
from jaxdrop.settings.build import KEEPS, site_keeps
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.settings.values import BUILT_IN_MODELS, TRANSFORMER
from jaxdrop.store.points import DEFAULT_ARM, Point, identity, spell, varying
from jaxdrop.store.ranges import at_share, between
from jaxdrop.sweeps.asked import FEWER_RUNS, grid, has_floats
from jaxdrop.training.loop import steps_per_epoch

# What `--trials` searches where nothing sets a value.
DEFAULT_RANGES = {
    "learning_rate of momentum": between(0.001, 2, scale="log"),
    "learning_rate of momentum for numbers": between(0.0005, 0.7, scale="log"),
    # Damping multiplies the rate by 1 - momentum, which is a tenth by default.
    "learning_rate of damped": between(0.01, 20, scale="log"),
    "learning_rate of damped for numbers": between(0.005, 7, scale="log"),
    "learning_rate of adamw": between(0.0002, 0.6, scale="log"),
    "learning_rate of adamw for numbers": between(0.0001, 0.3, scale="log"),
    # Searched up to 1 on the ten tables that like decay most, 44 of 50 seeds chose 0.1 or less.
    "weight_decay of momentum": between(1e-5, 0.1, scale="log"),
    "weight_decay of damped": between(1e-5, 0.1, scale="log"),
    # AdamW multiplies its decay by a smaller rate, and by no momentum.
    "weight_decay of adamw": between(0.001, 10, scale="log"),
    # Dropout's rate is searched on a logarithmic scale, from practically off.
    "input_keep": between(0.7, 0.998, scale="log1m"),
    "hidden_keep": between(0.4, 0.995, scale="log1m"),
}
_HOW_TO_DROP = {"noise", "noise_window", "mask_per", "update"}
_OF_DROPOUT = {*KEEPS, *_HOW_TO_DROP}  # Giving any of these gives an arm dropout.


class _Dropout(NamedTuple):
    """Why an arm has dropout.

    Attributes:
        named: Whether its name includes dropout.
        on: Whether it has dropout, for any reason.
        described: Its own settings that say how to drop, and not how much.
    """

    named: bool
    on: bool
    described: set[str]


def expand(
    common: Texts, arms: Mapping[str, Texts], defaults: Mapping[str, Texts], task: str, search: bool
) -> list[Point]:
    """Every point of every arm. A setting that does not apply to a point is None.

    In a replay, `defaults` has those that each arm had. They take the place of today's.
    """
    shared, points = parse_level(common, "globally"), list[Point]()
    TASKS[task].refuse(f"model={common.get('model')}")  # Before the data is misread.
    for arm, texts in (arms or {DEFAULT_ARM: {}}).items():
        names = methods.methods_in(arm, bool(texts or "trick" in common))
        given, replayed = {*common, *texts}, dict(defaults.get(arm, {}))
        if given & set(SPLIT_KEEP):
            replayed.pop("keep", None)
        usual = {"model": TASKS[task].model} | methods.settings_of(names, search) | replayed
        drops = any(methods.METHODS[name].drops for name in names)
        described = (texts if arms else common).keys() & _HOW_TO_DROP
        rule = _Dropout(drops, drops or not arms or bool(given & _OF_DROPOUT), described)
        for axes, own in _for_each_function(
            _axes(arm, usual, shared, texts), texts, given, replayed, search
        ):
            total = len(points) + math.prod(map(len, axes.values()))
            limits.check(total, limits.RUNS, "runs", FEWER_RUNS)
            settled = given | replayed.keys() | own
            for point in grid(**axes):
                point = _with_dropout(point, settled, rule, search)
                point = _with_default_ranges(point, settled, task) if search else point
                points.append(_settled(point, settled, task))
    _check_types(points)
    return list({identity(point): point for point in points}.values())


def _axes(arm: str, defaults: Texts, shared: Axes, texts: Texts) -> Axes:
    usual = {k: parse_axis(k, defaults.get(k, s.default), s.parse) for k, s in SETTINGS.items()}
    axes = {"arm": [arm]} | usual | shared | parse_level(texts, f"in arm {arm!r}")
    if texts.keys() & set(SPLIT_KEEP):
        axes["keep"] = [None]
        built_in = set(axes["model"]) <= set(BUILT_IN_MODELS)
        if built_in and "keep" in shared and (unset := set(SPLIT_KEEP) - texts.keys()):
            warn(
                f"Arm {arm!r} replaces --keep at every site, so its {unset.pop()} is the "
                "default. Set both input_keep and hidden_keep in the arm to choose."
            )
    return axes if None in axes["keep"] else axes | {name: [None] for name in SPLIT_KEEP}


def _for_each_function(
    axes: Axes, texts: Texts, given: Collection[str], replayed: Texts, search: bool
) -> Iterator[tuple[Axes, set[str]]]:
    """An arm's axes for each of its models and stacks of tricks, and the settings they decide."""
    arm, defaults = axes["arm"][0], {}
    for model, own_tricks in itertools.product(axes["model"], axes["trick"]):
        stack = methods.stacked_tricks(arm, own_tricks)
        of_model, of_tricks = model_settings.settings_of(model, given), tricks.settings_of(stack)
        if both := of_model.keys() & of_tricks.keys() - set(SETTINGS):
            raise InputError(f"Both {model} and {stack} have a setting {min(both)!r}. Rename one.")
        defaults[model, stack] = of_model | of_tricks
    check_names(arm, texts, [k for own in defaults.values() for k in own if k not in SETTINGS])
    for (model, stack), own in defaults.items():
        added: Axes = {"model": [model], "trick": [stack]}
        for name, default in (own if search else at_share(own, 0.5)).items():
            text, parse = texts.get(name, replayed.get(name)), tricks.parser_for(own[name]) or str
            if name not in SETTINGS or name not in given:
                added[name] = [default] if text is None else parse_axis(name, text, parse)
        yield axes | added, set(added) - {"model"}


def _with_dropout(point: Point, given: Collection[str], rule: _Dropout, search: bool) -> Point:
    """An arm has only what it names.

    Unless a keep is given, a linear model keeps its inputs, and a user's module runs as written.
    """
    model, has_keep = point["model"], point["keep"] is not None
    if has_keep:
        return point
    if model not in ("mlp", TRANSFORMER) and not rule.named:
        if model in BUILT_IN_MODELS and rule.described and point["input_keep"] is None:
            raise InputError(
                f"Arm {point['arm']!r} sets {min(rule.described)}, but the model {model} drops "
                "nothing unless it has a keep. Give one, such as keep=0.8."
            )
        return point
    if not rule.on:
        return point | {"keep": 1.0}
    # Under fixed_count a keep decides shapes.
    searched = search and point["noise"] != "fixed_count"
    if model not in BUILT_IN_MODELS:
        is_open = searched and "hidden_keep" not in given
        return point | {"keep": DEFAULT_RANGES["hidden_keep"]} if is_open else point
    ranges = {k: DEFAULT_RANGES[k] for k in SPLIT_KEEP if searched and k not in given}
    return point | {"input_keep": point["input_keep"] or 0.8} | ranges


def _with_default_ranges(point: Point, given: Collection[str], task: str) -> Point:
    """`given` names the settings that were asked for."""
    rule = "damped" if point["momentum_form"] == "damped" else point["optimizer"]
    ranges, numbers = DEFAULT_RANGES, TASKS[task].standardised
    searched = {
        "learning_rate": ranges[f"learning_rate of {rule}{' for numbers' if numbers else ''}"],
        "weight_decay": ranges[f"weight_decay of {rule}"],
    }
    return point | {name: searched[name] for name in searched if name not in given}


def _check_types(points: list[Point]) -> None:
    """A column has one type, so one trick's whole numbers would become another's floats."""
    whole = {k for point in points for k in point if k not in SETTINGS and type(point[k]) is int}
    for name in (name for name in whole if any(has_floats(point.get(name)) for point in points)):
        raise InputError(
            f"{name} is a whole number in one trick and a float in another. Rename one."
        )


def _settled(point: Point, given: Collection[str], task: str) -> Point:
    """`given` names the settings that were asked for, rather than left at their defaults."""
    _refuse_what_cannot_work(point)
    if point["learning_rate"] is None:
        usual = TASKS[task].learning_rate
        point["learning_rate"] = 0.001 if point["optimizer"] == "adamw" else usual
    point["scaling"] = point["scaling"] or (
        "test" if point["model"] in BUILT_IN_MODELS else "train"
    )
    if point["noise"] == "dropconnect":
        if point["mask_per"] == "example" and "mask_per" in given:
            raise InputError("DropConnect draws one mask a batch. Leave mask_per=example out.")
        point["mask_per"] = "batch"
    if point["model"] not in BUILT_IN_MODELS:
        if point["keep"] is None and "hidden_keep" in given:
            point["keep"] = point["hidden_keep"]
        if point["model"] != TRANSFORMER:
            point |= {"hidden": None, "activation": None}
        elif "hidden" not in given:
            point["hidden"] = [64, 64]
        return point | dict.fromkeys(("positive_class", *SPLIT_KEEP))

    is_mlp = point["model"] == "mlp"
    if not is_mlp:
        point |= {"hidden": None, "activation": None, "hidden_keep": None}
    if point["model"] != "logistic":
        point["positive_class"] = None
    if point["keep"] is not None:
        point |= dict.fromkeys(SPLIT_KEEP)
    elif point["input_keep"] is None:
        point["input_keep"] = 1.0

    layers = 1 + len(point["hidden"] or ())
    for name, unit in (("keep", "sites (the input and each hidden layer)"), ("max_norm", "layers")):
        if isinstance(point[name], list) and len(point[name]) != layers:
            raise InputError(
                f"{name}={spell(point[name])} has {len(point[name])} values, but the model of arm "
                f"{point['arm']!r} has {layers} {unit}. Give one value, or {layers}."
            )
    if point["update"] == "matched":  # Checked here, since `build` gets these traced.
        low = at_share(point, 0)
        decay = min(
            value for value in (low["momentum"], low["final_momentum"]) if value is not None
        )
        matched_momentum(1.0, decay, keep=site_keeps(low))
    if is_mlp:
        limits.check(max(point["hidden"]), limits.WIDTH, "hidden units", "Use a narrower layer.")
        if point["init_scale"] == 0:
            raise InputError("With init_scale=0 the MLP's hidden units never differ. Go above 0.")
    return point


def _refuse_what_cannot_work(p: Point) -> None:
    from_file, adamw = p["model"] not in BUILT_IN_MODELS, p["optimizer"] == "adamw"
    by_batch = p["noise"] in ("bernoulli", "fixed_count") and p["mask_per"] == "batch"
    matchable = by_batch and p["noise_window"] == [0, 1] and p["momentum_form"] != "nesterov"
    clashes = {
        "update": (
            p["update"] == "matched" and (from_file or adamw or not matchable),
            "it needs a built-in model, classical or damped momentum, and units that are dropped "
            "throughout, with mask_per=batch",
        ),
        "input_keep": (from_file and p["input_keep"], "a Flax model has only sites. Use keep"),
        "init_scale": (
            from_file and p["init_scale"] is not None,
            "a Flax model initialises itself",
        ),
        "max_norm": (
            from_file and isinstance(p["max_norm"], list),
            "a Flax model takes one limit",
        ),
        "batch_norm": (
            p["batch_norm"] and p["model"] not in ("mlp", TRANSFORMER),  # `build` refuses that.
            "it is for the MLP only",
        ),
        "batch_size": (
            p["batch_norm"] and p["batch_size"] == 1,
            "batch_norm needs several examples",
        ),
        "final_momentum": (adamw and p["final_momentum"] is not None, "adamw has no ramp"),
        "momentum_form": (adamw and p["momentum_form"] != "classical", "adamw has one form"),
    }
    for name, (clashing, why) in clashes.items():
        if clashing:
            raise InputError(f"{name}={spell(p[name])} cannot work in arm {p['arm']!r}: {why}.")


def fit_to_data(point: Point, data: Dataset) -> Point:
    """Settles what depends on the data: the positive class, and the epochs for `min_steps`."""
    if point["model"] == "logistic" and TASKS[data.task].stratified:
        default = data.classes[1 if data.num_classes == 2 else 0]
        chosen = class_name(point["positive_class"]) or default
        point = point | {"positive_class": check_choice("positive_class", chosen, data.classes)}
    if point["min_steps"]:
        steps = steps_per_epoch(point["train_size"] or len(data.train.x), point["batch_size"])
        point = point | {"epochs": max(point["epochs"], math.ceil(point["min_steps"] / steps))}
    return point


def equal_arms(points: list[Point]) -> Iterator[tuple[str, str]]:
    """Pairs of arms that are the same experiment under two names."""
    arms: dict[str, set[str]] = {}
    for point in points:
        plain = point | dict.fromkeys(("arm", *SPLIT_KEEP)) | {"keep": site_keeps(point)}
        arms.setdefault(point["arm"], set()).add(identity(plain))
    return ((a, b) for a, b in itertools.combinations(arms, 2) if arms[a] == arms[b])


def spelt_out(points: Sequence[Point]) -> dict[str, dict[str, str]]:
    """By arm, each setting that has one value there, as the text that gives it."""
    found: dict[str, dict[str, str]] = {}
    for arm in dict.fromkeys(point["arm"] for point in points):
        own = [point for point in points if point["arm"] == arm]
        axes = {"arm", "trick", *varying(own)}  # The name and the flags give the tricks.
        found[arm] = {k: spell(v) for k, v in own[0].items() if k not in axes and _has_text(k, v)}
    return found


def _has_text(name: str, value: object) -> bool:
    """A setting that does not apply has none, and nor has a word that flags would split."""
    if isinstance(value, str):
        return not re.search(r"[:,=]|^none$", value)
    return value is not None or (name in SETTINGS and SETTINGS[name].default == "none")
