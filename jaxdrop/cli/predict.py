"""`jaxdrop predict`: a finished folder's answers for the rows of a file."""

from pathlib import Path

from jaxdrop.analysis.results import load_results
from jaxdrop.cli.flags import Options
from jaxdrop.data.targets import is_number
from jaxdrop.errors import InputError
from jaxdrop.inference.ensemble import load_ensemble
from jaxdrop.settings import user_files
from jaxdrop.store import tidy
from jaxdrop.store.files import replacing


def write_predictions(options: Options) -> None:
    if not (options.positional and options.input and options.output):
        raise InputError("Give all three: jaxdrop predict WORKDIR --input=FILE --output=FILE.")
    source, output = (Path(name).expanduser() for name in (options.input, options.output))
    if output.suffix.lower() != ".csv" or output.resolve() == source.resolve():
        raise InputError(f"--output is {output}. Name a .csv file other than the input.")
    results = load_results(*options.positional)
    code = {"model": options.model, "trick": options.trick}
    with user_files.frozen({}), user_files.explaining(user_files.paths_read()):
        ensemble = load_ensemble(results, arm=options.arm, seed=options.seed, **code)
        found = ensemble.predict(
            source,
            samples=options.samples,
            header=options.header,
            decimal=options.decimal,
            missing_values=options.missing_values or (),
            number_columns=options.number_columns or (),
        )
    table = found.to_dataframe()
    if found.labels.dtype.kind == "U":
        table["prediction"] = [v if is_number(v) else tidy.cell(v) for v in found.labels.tolist()]
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as file:
        table.to_csv(file, index=False)
    first, *others = ensemble.runs
    seeds = f"{len(ensemble.runs)} seeds" if others else f"seed {first.seed}"
    print(f"Wrote {len(table):,} predictions to {output}, from {seeds} of {ensemble.label}.")
