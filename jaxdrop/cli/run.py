"""`jaxdrop run`: from its flags to a sweep and its report."""

import re
from pathlib import Path

from jaxdrop.analysis.report import report, report_on
from jaxdrop.analysis.results import Results
from jaxdrop.analysis.study import Study
from jaxdrop.cli import suite, terminal
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import Options
from jaxdrop.cli.workdir import derived_workdir, shorter_study
from jaxdrop.errors import InputError, listed
from jaxdrop.settings import user_files
from jaxdrop.store import formats, sources
from jaxdrop.sweeps.devices import split_cpu
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.points import clean_seeds
from jaxdrop.sweeps.sweep import sweep


def run_study(options: Options) -> None:
    """A flag file may hold several commands, which grow one folder."""
    root = None
    for command in (*options.earlier, options):
        with user_files.frozen(_copies(command)):
            root, results, failed = _sweep(command, root)
    if results.suite and options.shard:
        print(f"\nOnce every shard has ended, pool them with: jaxdrop report {root}")
    elif not options.dry_run:
        for stored in results.datasets.values() if results.suite else ():
            report_on(Study(stored), stored.workdir, figures=False)
        print(f"\n{report(results, margin=options.margin, figures=options.figures)}")
    if failed:
        raise InputError(f"{listed(failed)} failed, as said above. Mend that, and run this again.")


def _sweep(options: Options, root: Path | None) -> tuple[Path, Results, list[str]]:
    """The study's folder, all that it then holds, and the data sets that failed."""
    arguments = (suite.sweep_arguments if options.suite else sweep_arguments)(options)
    split_cpu(len(clean_seeds(arguments["seeds"], 1, arguments["shard"])) or 1)
    workdir = root or Path(options.workdir or derived_workdir(options, arguments)).expanduser()

    def show(plan: Plan) -> None:
        is_new = not (options.workdir or plan.manifest.chunks or plan.name)
        terminal.show_study(plan, shorter_study(workdir, plan) if is_new else None)
        if options.dry_run:
            terminal.show_needs(plan)

    with user_files.explaining(user_files.paths_read()):
        results = sweep(**arguments, workdir=workdir, on_plan=show, dry_run=options.dry_run)
    return workdir, results, [name for name in results.failed if name in arguments["data"]]


def _copies(options: Options) -> dict[str, Path]:
    """A replay runs the code that its folder kept, but for files that the command line names."""
    if not options.replays:
        if options.source:
            raise InputError(
                "--source is for a run folder's flags.txt. Replay that, with --flagfile."
            )
        return {}
    versions = formats.unnamed_sources(options.replays)
    versions |= dict(flag.rpartition("=")[::2] for flag in options.source)
    copies, typed = {}, " ".join(options.typed)
    for file, version in versions.items():
        if re.search(rf"[=,+ ]{re.escape(file)}(:| |$)", typed):
            continue
        if copy := sources.find(options.replays, version):
            copies[file] = copy.resolve()
        elif not sources.is_version(user_files.path_of(f"{file}:"), file, version):
            raise InputError(
                f"{options.replays / 'source'} lacks the version of {file} that its runs had, and "
                f"{file} here may be another. Restore the copy; or to run {file} as it is now, "
                "type the flags in place of --flagfile."
            )
    return copies
