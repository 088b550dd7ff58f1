"""`jaxdrop report`: judging run folders again, one study or several data sets."""

from pathlib import Path

from jaxdrop.analysis.pooling import pool
from jaxdrop.analysis.report import Report, report
from jaxdrop.cli import suite
from jaxdrop.cli.flags import Options
from jaxdrop.cli.run import choices_of
from jaxdrop.errors import InputError
from jaxdrop.store.manifest import MANIFEST
from jaxdrop.store.results import load_results


def rebuild(options: Options) -> Report:
    folders = [Path(folder).expanduser() for folder in options.positional]
    is_suite = len(folders) == 1 and (folders[0] / suite.INDEX).exists()
    wanted = {"output": options.output, "figures": options.figures, **choices_of(options)}
    if not (is_suite or options.pool):
        results = load_results(*folders)
        if not (results.workdir / MANIFEST).exists():  # A folder of shards has no table of its own.
            results.write_table()
        return report(results, **wanted)
    if unused := choices_of(options).keys() - {"baseline", "margin"}:
        raise InputError(
            f"Each data set is pooled as its sweep judged it. Leave --{unused.pop()} out."
        )
    if is_suite:
        return suite.report_suite(folders[0], options)
    if not options.output:
        raise InputError("--pool needs a folder for the pooled report. Add --output=DIR.")
    return pool(map(load_results, folders), **wanted)
