"""From the flags for one data set to the arguments of `sweep`."""

import inspect
import re
from typing import Any, cast

from jaxdrop.analysis.study import check_options
from jaxdrop.choices import DEFAULTS
from jaxdrop.cli.flags import LOCAL, Options, as_flags
from jaxdrop.data.dataset import Dataset, default_metric
from jaxdrop.data.sources import load_dataset, usual_task
from jaxdrop.errors import InputError
from jaxdrop.settings import discarding, user_files
from jaxdrop.settings.arms import split_arm
from jaxdrop.settings.build import BUILD_VERSION, recording, respell, static_settings
from jaxdrop.settings.crossing import expand, fit_to_data, spelt_out
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.settings.values import files_in, is_file
from jaxdrop.store.manifest import Choices
from jaxdrop.store.points import Point
from jaxdrop.store.sources import Files, version_of
from jaxdrop.sweeps.asked import clean_points, clean_seeds, default_seeds

Arguments = dict[str, Any]
# Flags that are arguments of the same name.
DATA_FLAGS = list(inspect.signature(load_dataset).parameters)[1:]
_SWEEP_FLAGS = (
    *("max_parallel", "eval_every", "precision", "deterministic", "trials"),
    *("save_weights", "save_predictions"),
)


def sweep_arguments(options: Options) -> Arguments:
    return with_data(options, checked(options))


def checked(options: Options) -> Arguments:
    """The arguments that need no data. Their flags are checked before that is loaded."""
    texts = {name: text for name, text in options.given.items() if name in SETTINGS}
    arms = dict(map(split_arm, options.arm))
    task = options.task or usual_task(options.dataset) or "classification"
    points = expand(texts, arms, options.arms_defaults(), task, bool(options.trials))
    check_options(points, choices_of(options))
    code = [options.metric, *(options.track or ())]
    code += dict.fromkeys(point[name] for point in points for name in ("model", "trick"))
    return (
        {name: getattr(options, name) for name in _SWEEP_FLAGS}
        | choices_of(options)
        | {
            "build": recording(options.metric, options.track or ()),
            "build_version": BUILD_VERSION,
            "respell": respell,
            "points": points,
            "seeds": clean_seeds(_seeds(options), len(points), None),
            "shard": _shard(options.shard),
            "sources": user_files.contents(spec for one in code for spec in files_in(one)),
        }
    )


def with_data(options: Options, arguments: Arguments, in_suite: bool = False) -> Arguments:
    data = load_dataset(options.dataset, **{name: getattr(options, name) for name in DATA_FLAGS})
    points = clean_points([fit_to_data(point, data) for point in arguments["points"]], None)
    arms = dict(map(split_arm, options.arm))
    with user_files.explaining(user_files.paths_read()):
        for point in (point for point in points if point["trick"]):
            discarding.check(point, {*options.given, *arms.get(point["arm"], ())}, data)
    flags = [*options.replay(), *versions_of(arguments["sources"]), DEFAULTS]
    metric = default_metric(data, in_suite)
    flags += _defaults(options, points, data, len(arguments["seeds"]), metric)
    return arguments | {
        "data": data,
        "points": points,
        "static": static_settings(points),
        "flags": flags,
    }


def versions_of(files: Files) -> list[str]:
    return [f"--source={file}={version_of(file, content)}" for file, content in files.items()]


def _defaults(
    options: Options, points: list[Point], data: Dataset, seeds: int, metric: str
) -> list[str]:
    """All that the flags leave open, so that a later change of a default cannot change a replay."""
    unset = options.defaults.keys() - {*options.given, *LOCAL, *SETTINGS, "arm"}
    values = {name: getattr(options, name) for name in sorted(unset)}
    settled: Arguments = {
        "scale": data.preprocessing.scale,
        "metric": metric,
        "task": data.task,
    }
    settled |= {} if options.seeds else {"num_seeds": seeds}
    values |= {k: v for k, v in settled.items() if values.get(k, "") in (None, "auto")}
    arms, own = spelt_out(points), dict(map(split_arm, options.arm))
    for name in (name for name in SETTINGS if name not in options.given):
        if len(texts := {texts.get(name) for texts in arms.values()}) == 1:
            values[name] = texts.pop()
    values["arm"] = []
    for arm, settings in arms.items():
        said = {*options.given, *own.get(arm, ()), *(k for k in values if values[k] is not None)}
        values["arm"].append(
            ":".join([arm, *(f"{k}={v}" for k, v in settings.items() if k not in said)])
        )
    return as_flags({name: value for name, value in values.items() if value is not None})


def _seeds(options: Options) -> int | list[int]:
    if options.seeds is None:
        if options.num_seeds is not None and options.num_seeds < 1:
            raise InputError(f"--num_seeds is {options.num_seeds}. Give a positive whole number.")
        return options.num_seeds or default_seeds(max(options.folds or 1, 1), options.trials) or 1
    if "num_seeds" in options.given:
        raise InputError("Both --seeds and --num_seeds are set. Use one or the other.")
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", options.seeds):
        raise InputError(f"--seeds={options.seeds} is not valid. List whole numbers, as in 3,5,8.")
    return [int(seed) for seed in options.seeds.split(",")]


def _shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise InputError(f"--shard={text} is not valid. Give I/N, as in --shard=2/8.")
    return int(match[1]), int(match[2])


def choices_of(options: Options) -> Choices:
    """A metric from a file goes by its name, so a report needs no import."""
    given = {k: v for k in Choices.__annotations__ if (v := getattr(options, k)) is not None}
    named = {"metric": options.metric.rpartition(":")[2]} if is_file(options.metric) else {}
    return cast(Choices, given | named)
