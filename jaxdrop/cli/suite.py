"""`--suite`: from a file with a line for each data set to the arguments of one `sweep`."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxdrop.choices import DEFAULTS
from jaxdrop.cli import flags
from jaxdrop.cli.arguments import DATA_FLAGS, Arguments, checked, versions_of, with_data
from jaxdrop.cli.flags import Options
from jaxdrop.cli.record_use import with_record
from jaxdrop.errors import InputError, listed, warn
from jaxdrop.settings import bundled, user_files
from jaxdrop.sweeps.suite_folder import check_name

# As in a shell, a comment starts at a # that starts a word.
_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^#]|(?<=\S)#)*""")


def suite_arguments(options: Options) -> Arguments:
    """A wrong flag refuses the whole suite. Data that cannot be loaded fails only its own line."""
    lines, files = read_lines(options), dict[str, bytes]()
    _warn_of_overruled_flags(options, {name: study for name, (_, study, _) in lines.items()})
    by_name: dict[str, Arguments | InputError] = {}
    defaults: dict[str, list[str]] = {}
    for name, (_, study, arguments) in lines.items():
        files |= arguments["sources"]
        try:
            loaded = with_data(study, arguments, in_suite=True)
            by_name[name] = with_record(study, loaded)
            defaults[name] = loaded["flags"][loaded["flags"].index(DEFAULTS) + 1 :]
        except InputError as error:
            by_name[name] = error

    # The folder keeps the lines, with their paths resolved and their own defaults spelt out.
    every, text = list(defaults.values()), ""
    common = [flag for flag in every[0] if all(flag in one for one in every)] if every else []
    for name, (line, _, _) in lines.items():
        own = [f for f in defaults.get(name, ()) if f not in common or f.startswith("--arm=")]
        text += shlex.join([name, *line.replay(), DEFAULTS, *own]) + "\n"
    files[kept := f"{Path(options.suite).stem}.suite"] = text.encode()
    _, _, first = next(iter(lines.values()))  # Each data set has its own in place of these.
    return {name: first[name] for name in ("build", "points", "seeds", "shard")} | {
        "data": by_name,
        "baseline": options.baseline,
        "margin": options.margin,
        "pool": next((one.pool for _, one, _ in lines.values() if one.pool is not None), None),
        "sources": files,
        "flags": [f"--suite={kept}", *options.replay(), *versions_of(files), DEFAULTS, *common],
    }


def read_lines(options: Options) -> dict[str, tuple[Options, Options, Arguments]]:
    """By name: each line's flags, the command on that data set, and its checked arguments."""
    copy = user_files.copy_of(options.suite)
    path = copy or bundled.suite_file(options.suite)
    try:
        texts = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {path} ({error}). Save it as UTF-8.") from error
    found: dict[str, tuple[Options, Options, Arguments]] = {}
    shared: list[str] = []
    for number, text in enumerate(texts, start=1):
        with _on_line(number, path):
            if not (words := _words(text)):
                continue
            names_data = any(word.partition("=")[0] == "--dataset" for word in words)
            if words[0].startswith("--") and not names_data:  # It holds for all later lines.
                shared += words
                flags.of_line(shared, path.parent)  # A mistake is named by its own line.
                continue
            check_name(name := words[0], found)
            line = flags.of_line([*shared, *words[1:]], Path() if copy else path.parent)
            study = flags.for_data_set(options, line, DATA_FLAGS)
            if "dataset" not in study.given:
                raise InputError(f"It names no data. Write it like: {name} --dataset={name}")
            found[name] = line, study, checked(study)
    if not found:
        raise InputError(
            f"{path} names no data set. Write a line for each, as in: wine --dataset=wine.csv"
        )
    return found


def _warn_of_overruled_flags(options: Options, studies: Mapping[str, Options]) -> None:
    for flag in sorted(options.given.keys() & {"dataset", "metric", *DATA_FLAGS}):
        asked = options.given[flag]
        if names := [name for name, one in studies.items() if one.given.get(flag) != asked]:
            warn(
                f"--{flag} is not used on {listed(names)}, whose lines in the suite set their own. "
                "To change it there, edit a copy of the suite's file."
            )


def _words(text: str) -> list[str]:
    """Quotes group words, and a backslash is part of its word, as in a Windows path."""
    lexer = shlex.shlex(_BEFORE_COMMENT.findall(text)[0], posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return list(lexer)
    except ValueError as error:
        raise InputError(f"{error}. Put a word that holds a quote in the other quotes.") from error


@contextlib.contextmanager
def _on_line(number: int, path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"For line {number} of {path}: {error}") from error
