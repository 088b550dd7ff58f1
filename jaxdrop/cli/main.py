"""Picks the command, and turns whatever ends it into one message and an exit status."""

import errno
import importlib.metadata
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from jaxdrop.cli import flags
from jaxdrop.errors import InputError, JaxdropWarning, check_choice

USAGE = """\
usage: jaxdrop run [flags]             train a study, and write its results and report
       jaxdrop report WORKDIR...       rebuild the report of run folders or shards

Start with: jaxdrop run --experiment=quickstart"""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    with warnings.catch_warnings():
        warnings.simplefilter("default", JaxdropWarning)
        try:
            _dispatch(arguments)
        except InputError as error:
            return _fail(f"error: {error}", 2)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space" if full else "Check the path and its permissions"
            return _fail(f"error: {error}. {remedy}, and run the same command to continue.", 1)
        except KeyboardInterrupt as stop:
            number = stop.args[0] if stop.args else signal.SIGINT
            return _fail("Stopped. Run the same command to continue.", 128 + number)
    return 0


def _dispatch(arguments: list[str]) -> None:
    if arguments == ["--version"]:
        print(importlib.metadata.version("jaxdrop"))
    elif not arguments or {"--help", "-h", "--helpfull"} & set(arguments) or arguments == ["help"]:
        command = "report" if "report" in arguments[:1] else "run"
        print(f"{USAGE}\n\n{flags.describe(command)}")
    else:
        if importlib.metadata.version("jax").startswith(("0.10.", "0.11.")):
            # XLA would announce GSPMD's retirement at every compilation: see `partitioner_for`.
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        from jaxdrop.cli import commands, terminal

        warnings.showwarning = terminal.show_warning
        if arguments[0].startswith("-"):
            arguments.insert(0, "run")
        command = check_choice("command", arguments[0], ("run", "report"))
        getattr(commands, command)(flags.parse(command, arguments[1:]))


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status
