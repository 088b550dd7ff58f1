"""`jaxdrop report`: judging run folders again, as one study or pooled."""

from jaxdrop.analysis.page import Report
from jaxdrop.analysis.pooling import pool
from jaxdrop.analysis.report import report
from jaxdrop.analysis.results import load_results
from jaxdrop.cli.arguments import choices_of
from jaxdrop.cli.flags import Options
from jaxdrop.errors import InputError


def rebuild(options: Options) -> Report:
    wanted = {"output": options.output, "figures": options.figures, **choices_of(options)}
    if not options.pool:
        return report(load_results(*options.positional), **wanted)
    if unused := choices_of(options).keys() - {"baseline", "margin"}:
        raise InputError(
            f"Each data set is pooled as its sweep judged it. Leave --{unused.pop()} out."
        )
    if not options.output:
        raise InputError("--pool needs a folder for the pooled report. Add --output=DIR.")
    return pool(map(load_results, options.positional), **wanted)
