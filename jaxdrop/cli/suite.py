"""`--suite`: one study on each data set of a file, and their pooled report."""

import json
import re
import shlex
from pathlib import Path

import filelock

from jaxdrop.analysis.pooling import pooled_report
from jaxdrop.analysis.report import Report
from jaxdrop.cli import flags
from jaxdrop.cli.flags import Options
from jaxdrop.cli.run import DATA_FLAGS, run_study
from jaxdrop.errors import InputError, NoMeaning, warn
from jaxdrop.settings import bundled
from jaxdrop.settings.arms import split_arm
from jaxdrop.store.files import write_atomically
from jaxdrop.store.folder import read_margins, remember_margin
from jaxdrop.store.points import digest
from jaxdrop.store.results import load_results

INDEX = "suite.json"
_GROWING = ("trials", "num_seeds", "seeds", "margin", "baseline")  # Not part of the folder's name.


def run_suite(options: Options) -> None:
    """A data set that fails is named, and the others go on."""
    studies, stem = studies_of(options), Path(options.suite).stem
    lasting = [flag for flag in options.replay() if flag[2:].partition("=")[0] not in _GROWING]
    root = Path(options.workdir or f"runs/{stem}-{digest(lasting)[:8]}").expanduser()
    failed: dict[str, str] = {}
    for number, (name, study) in enumerate(studies.items(), start=1):
        print(f"\n{name} ({number} of {len(studies)})", flush=True)
        try:
            _run_what_has_meaning(name, study.with_flags(workdir=str(root / name)))
        except InputError as error:
            why = "the same fault." if str(error) in failed.values() else error
            warn(f"{name} failed, and the others go on: {why}")
            failed[name] = str(error)
    if len(failed) == len(studies):
        raise InputError(f"Every data set failed. The last: {failed[name]}")
    if options.dry_run:
        return
    index = {"names": list(studies), "failed": failed, "baseline": options.baseline}
    with filelock.FileLock(root / ".lock"):  # Shards may end together.
        write_atomically(root / INDEX, json.dumps(index) + "\n")
    if not options.shard:
        print(f"\nPooled\n\n{report_suite(root, options)}")


def studies_of(options: Options) -> dict[str, Options]:
    """The command on each data set, by its name."""
    path = bundled.suite_file(options.suite)
    return {
        name: flags.for_data_set(options, line, path.parent, DATA_FLAGS)
        for name, line in _lines(path).items()
    }


def report_suite(root: Path, options: Options) -> Report:
    try:
        index = json.loads((root / INDEX).read_bytes())
        names, failed = index["names"], index["failed"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{root / INDEX} is damaged. Running the suite again rebuilds it."
        ) from error
    named = []
    for name in (name for name in names if name not in failed):
        try:
            named.append((name, load_results(root / name)))
        except InputError as error:
            failed[name] = str(error)
    if not named:
        raise InputError(f"{root} holds no study that can be read. Run the suite again.")
    output = options.given.get("output")
    if options.margin and not output:
        remember_margin(root, "pooled", options.margin)
    return pooled_report(
        named,
        failed,
        Path(output or root).expanduser(),
        baseline=options.baseline or index.get("baseline"),
        margin=options.margin or read_margins(root).get("pooled"),
        figures=options.figures,
    )


def _run_what_has_meaning(name: str, options: Options) -> None:
    try:
        run_study(options)
    except NoMeaning as error:
        arms = {split_arm(text)[0]: text for text in options.arm}
        if error.arm not in arms or error.arm == (options.baseline or next(iter(arms))):
            raise
        warn(f"Arm {error.arm!r} is skipped on {name}: {error}")
        del arms[error.arm]
        _run_what_has_meaning(name, options.with_flags(arm=list(arms.values())))


def _lines(path: Path) -> dict[str, list[str]]:
    """Each data set's flags, by its name."""
    try:
        lines = [
            shlex.split(line, comments=True) for line in path.read_text("utf-8-sig").splitlines()
        ]
    except ValueError as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save it as UTF-8, and close its quotes."
        ) from error
    found: dict[str, list[str]] = {}
    for number, words in enumerate(lines, start=1):
        if not words:
            continue
        name, *line = words
        taken = {"figures", *map(str.casefold, found)}  # Each name is a folder's.
        if not re.fullmatch(r"\w[\w-]*", name) or name.casefold() in taken:
            raise InputError(
                f"Line {number} of {path} starts with {name!r}. Start each with a name of its own, "
                "of letters, digits, - and _, as in: wine --dataset=wine.csv"
            )
        found[name] = line
    if not found:
        raise InputError(
            f"{path} names no data set. Write a line for each: a name, then its flags."
        )
    return found
