"""The flags, in a private `FlagValues`, and the flag files that hold studies."""

import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from jaxdrop.choices import (
    COVERS,
    DECIMALS,
    DEFAULTS,
    PRECISIONS,
    SCALES,
    SELECTIONS,
    SPLIT_KEEP,
    TASKS,
    THEN,
)
from jaxdrop.errors import InputError, suggest
from jaxdrop.settings import bundled
from jaxdrop.settings.arms import split_arm
from jaxdrop.settings.declarations import SETTINGS
from jaxdrop.settings.methods import METHODS

# Flags that say where and how to run a study, rather than what the study is.
LOCAL = ("experiment", "workdir", "shard", "dry_run", "max_parallel", "figures", "suite", "source")
_PATHS = ("dataset", "data_dir", "test_file")  # A replay finds these from any directory.
# Ways to say one thing: the command line's replaces a flag file's.
_ALTERNATIVES = (
    (("keep",), SPLIT_KEEP),
    (("seeds",), ("num_seeds",)),
    (("feature_columns",), ("ignore_columns",)),
    (("label_column",), ("label_columns",)),
)
# What other tools call our flags.
_ELSEWHERE = {
    "lr": "--learning_rate",
    "dropout": "--hidden_keep or --keep, the probability of staying on: 1 less the dropout rate",
    "seed": "--seeds for a list of seeds, or --num_seeds for how many",
}
_LINE = re.compile(
    r"""(--?\w+)(?:\s*=\s*|\s+(?=[^\s#]))(?:"(.*?)"|'(.*?)'|(.*?))(?:\s+#.*|\s*\\)?"""
)


class _GrowingList(flags.Flag):
    """A list that may be given several times, as it is when a refusal's flags are pasted."""

    value: Any

    def parse(self, argument: str) -> None:
        earlier = self.value if self.present else []
        super().parse(argument)
        self.value = list(dict.fromkeys([*earlier, *self.value]))


def _define(command: str) -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    own: dict[str, Any] = {"flag_values": values, "module_name": command}

    text = functools.partial(flags.DEFINE_string, **own)
    count = functools.partial(flags.DEFINE_integer, **own)
    switch = functools.partial(flags.DEFINE_boolean, **own)
    choice = functools.partial(flags.DEFINE_enum, **own)
    names = functools.partial(flags.DEFINE_list, **own)

    def growing(name: str, about: str) -> None:
        form = flags.ListParser(), flags.CsvListSerializer(",")
        flags.DEFINE_flag(_GrowingList(*form, name, None, about), **own)

    if command != "report":
        growing("number_columns", "These columns are numbers, whatever they look like.")
        growing("missing_values", "The spellings of a gap, beside the empty cell, NA, NaN and ?.")
        switch("header", None, "Whether a table's first row holds names; --noheader if it is data.")
        choice("decimal", None, DECIMALS, "A table's decimal mark, where the file leaves it open.")
    if command == "predict":
        text("input", None, "A table with the training columns, in any order; .npy; or a text.")
        text("output", None, "The CSV file to write, with one row for each row of the input.")
        text("arm", None, "The arm whose seeds are averaged; by default the best on validation.")
        count("seed", None, "Use this seed alone.")
        count("samples", None, "Noisy passes a seed, for Monte-Carlo uncertainty.")
        text("model", None, "FILE.py:NAME, if the runs had such a model.")
        text("trick", None, "FILE.py:NAME, if the runs had a trick of yours; + joins several.")
        return values

    text("baseline", None, "The arm that the others are compared with; by default the first.")
    about = "Differences within this are equivalent; for the error, in percentage points (0.1)."
    flags.DEFINE_float("margin", None, about, **own)
    names("tune", None, "The axes that are chosen on validation data (learning_rate).")
    text(
        "metric",
        None,
        "What is tuned on and judged: error (or rmse), loss, brier, calibration, auc, or "
        "FILE.py:NAME: a function of (outputs, targets), or a jaxdrop.Metric.",
    )
    choice("select", None, SELECTIONS, "Each run counts at its last epoch, or its best.")
    choice("covers", None, COVERS, "Intervals cover seeds and test examples, or seeds alone.")
    switch("figures", True, "Draw the report's figures; --nofigures is quicker.")
    if command == "report":
        text("output", None, "The folder to write to; by default the first workdir.")
        switch("pool", False, "The folders are different data sets: give one verdict over them.")
        return values

    for name, setting in SETTINGS.items():
        text(name, setting.default, setting.help)
    about = "NAME:setting=value:... These names need no settings, and + stacks them: "
    about += ", ".join(METHODS)
    flags.DEFINE_multi_string("arm", [], about, **own)
    names("track", None, "Record grad_norm, weight_norm, dead_units, sharpness or FILE.py:NAME.")
    text("experiment", None, "A study that comes with jaxdrop. --flagfile reads your own.")
    about = "FILE=VERSION, in a run folder's flags.txt: the copy in source/ that a command ran."
    flags.DEFINE_multi_string("source", [], about, **own)
    text("suite", None, "Run on several data sets: profile, tables, small, or a file.")
    switch("pool", None, "Average a suite's effects; --nopool gives a table of arms by data sets.")
    switch("recorded", True, "Use the standard methods' recorded runs, where their settings hold.")
    text(
        "dataset",
        "digits",
        "digits, iris, wine, breast_cancer, diabetes, mnist, fashion_mnist, kmnist, shakespeare, "
        "table:NAME, tfds:NAME, or a path.",
    )
    text("data_dir", None, "Where named data sets are kept; else $JAXDROP_DATA_DIR.")
    text("label_column", "label", "The column of a table that holds the target.")
    names("label_columns", None, "The columns of a table that hold several numbers or labels.")
    text("test_file", None, "A table of official test rows, with the same columns.")
    choice("task", None, TASKS, "A class (the default), numbers, labels of 0 and 1, or tokens.")
    count("context", None, "The characters in a window of a text (64).")
    count("characters", None, "Use only so many characters of a text, from its start.")
    count("shrink", None, "Average blocks of N x N pixels.")
    names("feature_columns", None, "Use these columns of a table, and no others.")
    growing("ignore_columns", "Leave these columns of a table out.")
    growing("text_columns", "These columns are categories, exactly as written.")
    text("group_column", None, "No feature: rows that share a value here stay together.")
    switch("group_copies", None, "Copies stay on one side of every split, unless --nogroup_copies.")
    count(
        "folds", None, "Cross-validate: seed s tests on fold (s - 1) % K. The seeds default to K."
    )
    choice("scale", "auto", SCALES, "Feature scaling. auto suits pixels and tables.")
    switch("center", True, "Subtract each feature's mean over the training split.")
    switch("validation", True, "Hold out a validation split; --novalidation trains on it.")
    about = "The share of the rows that are not tested on, which validates (0.1)."
    flags.DEFINE_float("validation_share", None, about, **own)
    count(
        "trials", None, "Search: each seed tries N draws of every arm's ranges, and takes its best."
    )
    count("num_seeds", None, "Use seeds 1 to N (1, or 10 with --trials).")
    text("seeds", None, "The seeds, as a list: 3,5,8.")
    choice("precision", "float32", PRECISIONS, "Of the products in training.")
    text("workdir", None, "The run folder; by default one under runs/, named from the settings.")
    count("max_parallel", None, "The most runs to train at once; by default planned for you.")
    text("shard", None, "I/N: train share I of N of the seeds, as one task of a job array.")
    count("eval_every", None, "Epochs between evaluations; by default a tenth of the run.")
    switch("save_weights", True, "Keep each run's final weights and optimiser state.")
    switch("save_predictions", True, "Keep each run's test predictions; a verdict needs none.")
    switch("deterministic", False, "Make a GPU repeat its results bit for bit.")
    switch("dry_run", False, "Print the runs, programs, chunks, memory and disk; train nothing.")
    return values


def describe(command: str) -> str:
    rules = "A slash separates per-layer values. A comma makes an axis: --learning_rate=0.03,0.1."
    rules += "\nWith --trials, A..B is a range to search; @log, @linear or @log1m gives its scale."
    listing = _define(command).get_help(include_special_flags=False).strip()
    return f"{rules}\n\n{listing}" if command == "run" else listing


@dataclasses.dataclass(frozen=True)
class Options:
    """A command's flags: `options.name` is the given value, or else the default.

    Attributes:
        earlier: The commands before this one in its flag file. They all grow one folder.
        replays: The run folder whose `flags.txt` it comes from, if it does.
        replayed: The defaults that such a file has spelt out, as flags.
        typed: The command line.
        grows: Whether it follows another command, whose metric then stays the folder's.
    """

    given: dict[str, Any]
    defaults: dict[str, Any]
    positional: list[str]
    earlier: Sequence["Options"] = ()
    replays: Path | None = None
    replayed: Sequence[str] = ()
    typed: Sequence[str] = ()
    grows: bool = False

    def __getattr__(self, name: str) -> Any:
        return self.given.get(name, self._replayed.get(name, self.defaults[name]))

    @functools.cached_property
    def _replayed(self) -> dict[str, Any]:
        unused = ("arm", "metric") if self.grows else ("arm",)
        return {k: v for k, v in _given("run", self.replayed)[0].items() if k not in unused}

    def arms_defaults(self) -> dict[str, dict[str, str]]:
        """In a replay, those of each arm that the command line does not define anew."""
        arms, typed = (
            _given("run", flags)[0].get("arm", []) for flags in (self.replayed, self.typed)
        )
        anew = {split_arm(text)[0] for text in typed}
        common = {name: text for name, text in self._replayed.items() if name in SETTINGS}
        return {arm: common | dict(texts) for arm, texts in map(split_arm, arms) if arm not in anew}

    def replay(self) -> list[str]:
        """The lines of a flag file that asks for the same study."""
        return as_flags({name: value for name, value in self.given.items() if name not in LOCAL})


def as_flags(values: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, value in values.items():
        if isinstance(value, bool):
            lines.append(f"--{'' if value else 'no'}{name}")
            continue
        if name in _PATHS and (name != "dataset" or _is_path(value)):
            value = Path(value).expanduser().absolute()
        lines += [f"--{name}={text}" for text in (value if name == "arm" else [_joined(value)])]
    return lines


def _is_path(dataset: str) -> bool:
    return ("." in dataset or "/" in dataset) and not dataset.startswith("tfds:")


def _joined(value: Any) -> str:
    """A list as absl reads one, which is as a line of CSV."""
    if not isinstance(value, list):
        return str(value)
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(value)
    return line.getvalue()


def parse(command: str, arguments: Sequence[str]) -> Options:
    """Flag files first, in order, then the command line, each overriding what came before."""
    sources: list[list[list[str]]] = []
    typed, replays = [], None
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name in ("--flagfile", "--experiment") and command == "run":
            value = value if equals else next(remaining, "")
            path = bundled.flag_file(value) if name == "--experiment" else Path(value)
            sources.append(_commands_in(path))
            replays = path.parent if path.name == "flags.txt" else replays
            if name == "--experiment":
                typed.append(f"{name}={value}")
        else:
            typed.append(argument)
    merged = (_merged(command, files, typed) for files in itertools.product(*sources))
    *earlier, last = (
        dataclasses.replace(one, replays=replays, grows=i > 0) for i, one in enumerate(merged)
    )
    return dataclasses.replace(last, earlier=earlier)


def of_line(words: Sequence[str], folder: Path) -> Options:
    """The flags on a line of a suite, with its paths, which start from `folder`, resolved."""

    def resolved(path: str) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    def with_files_resolved(text: str) -> str:
        return re.sub(r"[^=,:+]+\.py(?=:\w)", lambda file: resolved(file[0]), text)

    line = parse("run", [re.sub("(?<=^--flagfile=).+", lambda m: resolved(m[0]), w) for w in words])
    unfit = line.given.keys() & {"suite", "workdir", "shard", "dry_run"}
    if unfit or line.earlier:
        raise InputError(f"It sets --{min(unfit, default='then')}. Give that on the command line.")
    for name, value in line.given.items():
        if name in ("model", "trick", "metric"):
            line.given[name] = with_files_resolved(value)
        elif name in ("arm", "track"):
            line.given[name] = list(map(with_files_resolved, value))
        elif name in _PATHS and (name != "dataset" or _is_path(value)):
            line.given[name] = resolved(value)
    return line


def for_data_set(options: Options, line: Options, data_flags: Collection[str]) -> Options:
    """A suite's command on one of its lines. The command's margin is the pooled verdict's."""
    binding = {k: v for k, v in line.given.items() if k in ("dataset", "metric", *data_flags)}
    command = {k: v for k, v in options.given.items() if k not in ("suite", "margin")}
    given = dict(sorted(_override(_override(line.given, command), binding).items()))
    if options.arm:  # The command's first arm is the baseline, whatever arms the line adds.
        given["arm"] = [*options.arm, *(arm for arm in given["arm"] if arm not in options.arm)]
    arms = given.get("arm", [])
    if arms and given.get("baseline") in METHODS.keys() - {split_arm(arm)[0] for arm in arms}:
        given["arm"] = [*arms, given["baseline"]]  # A standard method needs only its name.
    # The defaults that a suite's data sets had in common say nothing of one that it lacked.
    replayed = [*options.replayed, *line.replayed] if line.replayed else []
    return dataclasses.replace(options, given=given, replayed=replayed)


def _merged(command: str, sources: Sequence[list[str]], typed: list[str]) -> Options:
    given: dict[str, Any] = {}
    replayed: list[str] = []
    for source in (*sources, typed):
        end = source.index(DEFAULTS) if DEFAULTS in source and command == "run" else len(source)
        (found, positional), replayed = _given(command, source[:end]), replayed + source[end + 1 :]
        if positional and command == "run":
            raise InputError(f"{positional[0]!r} is not a flag. Write each as --name=value.")
        if source is not typed and "experiment" in found:
            raise InputError("A flag file sets --experiment. Give that on the command line.")
        given = _override(given, found) if command == "run" else found
    values = _define(command)
    defaults = {name: values[name].default for name in values}
    return Options(given, defaults, positional, replayed=replayed, typed=typed[:end])


def _given(command: str, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags among the arguments, and the other words."""
    values = _define(command)
    positional = _parse_into(values, arguments)
    return {name: values[name].value for name in sorted(values) if values[name].present}, positional


def _parse_into(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    try:
        return values(["jaxdrop", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        remedy = suggest(f"--{error.flagname}", [f"--{name}" for name in values])
        remedy = remedy if remedy.endswith("?") else "--help lists the flags."
        if "dataset" not in values:
            remedy = f"This command takes {', '.join(f'--{name}' for name in values)}."
        elif any("trick=" in argument for argument in arguments):
            remedy += f" A trick's own setting goes inside an arm: --arm=NAME:{error.flagname}=..."
        elif error.flagname in _ELSEWHERE:
            remedy = f"Use {_ELSEWHERE[error.flagname]}."
        raise InputError(f"Unknown flag --{error.flagname}. {remedy}") from error
    except flags.Error as error:
        raise InputError(f"{error}. --help says what each flag takes.") from error


def _override(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    for one, other in _ALTERNATIVES:
        for said, replaced in ((one, other), (other, one)):
            if later.keys() & set(said):
                earlier = {name: value for name, value in earlier.items() if name not in replaced}
    arms = {split_arm(text)[0]: text for text in later.get("arm", [])}
    if len(arms) < len(later.get("arm", [])):
        raise InputError("Two arms have the same name. Give each --arm its own.")
    arms = {split_arm(text)[0]: text for text in earlier.get("arm", [])} | arms
    return earlier | later | ({"arm": list(arms.values())} if arms else {})


def _commands_in(path: Path) -> list[list[str]]:
    """A flag file's flags. Unlike absl alone, this allows a shell's quotes, spaces and comments."""
    try:
        lines = flags.FlagValues().read_flags_from_files([f"--flagfile={path}"])
    except (flags.Error, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Name a flag file in UTF-8.") from error
    commands: list[list[str]] = [[]]
    for line in (line.removeprefix("\N{BYTE ORDER MARK}").strip() for line in lines):
        if line == THEN:
            commands.append([])
        elif match := _LINE.fullmatch(line):
            if re.search(r"\s--\w+(=|\s|$)", match[4] or ""):
                raise InputError(
                    f"{path} has several flags on the line {line!r}. Give each a line."
                )
            commands[-1].append(f"{match[1]}={match[2] or match[3] or match[4] or ''}")
        elif line and not line.startswith("#"):
            commands[-1].append(re.sub(r"\s+(#.*|\\)$", "", line))
    return commands
