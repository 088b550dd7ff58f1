"""`jaxdrop run`: from its flags to a sweep and its report."""

from collections.abc import Sequence
from pathlib import Path

from jaxdrop.analysis.report import report
from jaxdrop.analysis.results import Results
from jaxdrop.cli import replay, terminal
from jaxdrop.cli.arguments import sweep_arguments
from jaxdrop.cli.flags import Options
from jaxdrop.cli.suite import suite_arguments
from jaxdrop.cli.workdir import derived_workdir, shorter_study
from jaxdrop.errors import InputError, listed
from jaxdrop.settings import user_files
from jaxdrop.sweeps.plan import Plan
from jaxdrop.sweeps.sweep import sweep


def run_study(options: Options) -> None:
    """A flag file may hold several commands, which grow one folder."""
    root = None
    for command in (*options.earlier, options):
        with user_files.frozen(replay.kept_copies(command)):
            root, results, failed = _sweep(command, root)
    if not options.dry_run:
        print(f"\n{_answer(options, root, results)}")
    if failed:
        raise InputError(f"{listed(failed)} failed, as said above. Mend that, and run this again.")


def _answer(options: Options, root: Path | None, results: Results) -> object:
    if options.shard and (results.suite or not results.runs):
        return f"This shard has ended. Once all have, judge them with: jaxdrop report {root}"
    return report(results, margin=options.margin, figures=options.figures)


def _sweep(options: Options, root: Path | None) -> tuple[Path, Results, list[str]]:
    """The study's folder, all that it then holds, and the data sets that failed."""
    arguments = (suite_arguments if options.suite else sweep_arguments)(options)
    if options.suite:  # At once, since checking fifty data sets takes a while.
        terminal.show_data_sets(arguments["data"])
    workdir = root or Path(options.workdir or derived_workdir(options, arguments)).expanduser()

    planned: list[Plan] = []

    def show(plans: Sequence[Plan]) -> None:
        planned.extend(plans)
        if options.suite and options.recorded:
            terminal.note_unused_record(plans)
        if options.suite and not options.dry_run:
            terminal.show_suite(plans, workdir)
            return
        for plan in plans:
            if options.replays:
                replay.check_same_study(options, plan.manifest)
            is_new = not (options.workdir or plan.manifest.chunks or plan.name)
            terminal.show_study(plan, shorter_study(workdir, plan) if is_new else None)
            if options.dry_run:
                terminal.show_needs(plan)

    def show_verdicts(plan: Plan) -> None:
        if arguments.get("pool") is False and not options.shard:
            terminal.show_verdicts(plan, planned)

    with user_files.explaining(user_files.paths_read()):
        results = sweep(
            **arguments,
            workdir=workdir,
            on_plans=show,
            on_end=show_verdicts,
            dry_run=options.dry_run,
        )
    return workdir, results, [name for name in results.failed if name in arguments["data"]]
