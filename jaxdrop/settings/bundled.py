"""The studies that come with jaxdrop: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

from jaxdrop.errors import InputError, check_choice

_PACKAGE = Path(__file__).parents[1]
_HOME = _PACKAGE if (_PACKAGE / "experiments").is_dir() else _PACKAGE.parent


def flag_file(name: str) -> Path:
    known = {path.stem: path for path in sorted(_HOME.glob("experiments/**/*.flags"))}
    return known[check_choice("experiment", name, known)]


def suite_file(name: str) -> Path:
    """The user's file, or else a bundled suite."""
    known = {path.stem: path for path in sorted(_HOME.glob("experiments/**/*.suite"))}
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name not in known:
        raise InputError(
            f"There is no file {name}. Check its path, or name one of: {', '.join(known)}."
        )
    return known[name]


def model_file(file: str) -> Path:
    """The user's file. Where there is none, a study's model is found from any folder."""
    own = Path(file).expanduser().resolve()
    studies = _HOME.glob("experiments/*.py")
    return _HOME / file if not own.exists() and _HOME / file in studies else own
