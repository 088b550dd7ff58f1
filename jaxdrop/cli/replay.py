"""Running a folder's `flags.txt` again: with the code that it kept, and as the same study."""

import re
from pathlib import Path

from jaxdrop.cli.arguments import DATA_FLAGS
from jaxdrop.cli.flags import Options
from jaxdrop.errors import InputError, listed
from jaxdrop.settings import user_files
from jaxdrop.settings.build import KEEPS
from jaxdrop.store import formats, sources
from jaxdrop.store.manifest import FORMAT_VERSION, Manifest


def check_same_study(options: Options, new: Manifest) -> None:
    """An older `flags.txt` leaves out its defaults, and today's may make it another study."""
    old = options.replays and formats.load(options.replays)
    if not isinstance(old, Manifest) or old.format_version == FORMAT_VERSION:
        return
    typed = {*re.findall(r"--(?:no)?(?:arm=)?(\w+)", " ".join(options.typed))}
    typed |= {*KEEPS} if typed & {*KEEPS} else set()
    changed: list[str] = []
    for point in (point for point in new.settings if point["arm"] not in typed):
        others = ([k for k in was.keys() - typed if point.get(k) != was[k]] for was in old.settings)
        changed += [f"{name} in arm {point['arm']!r}" for name in min(others, key=len)]
    if not typed & {*DATA_FLAGS} and new.data.checksum != old.data.checksum:
        changed.append("the data's splits or scale")
    if changed:
        raise InputError(
            f"{options.replays} is from an earlier version, and today's defaults would change "
            f"{listed(sorted({*changed}))}. Add the flags that CHANGELOG.md gives for that."
        )


def kept_copies(options: Options) -> dict[str, Path]:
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
