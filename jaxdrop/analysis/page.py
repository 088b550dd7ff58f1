"""A report's parts, as text for the terminal and as one HTML page."""

import base64
import dataclasses
import html
import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.tables import Table, as_frame, as_text
from jaxdrop.store.files import write_atomically
from jaxdrop.store.points import Row

_DETAILS_IN_TEXT = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `report` found. Printing it shows the `summary`, and a notebook shows the page.

    Attributes:
        comparisons: Each arm against the baseline.
        summary: The table, the verdicts, and the notes that bear on their meaning.
        text: That, and all the page's other notes.
        path: Of `report.html`.
    """

    comparisons: list[Comparison]
    summary: str
    text: str
    path: Path
    rows: list[Row] = dataclasses.field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return f"{self.summary}\n\nreport: {self.path}"

    def _repr_html_(self) -> str:
        """A notebook shows the page, in a frame that keeps its styles to itself."""
        page = html.escape(self.path.read_text("utf-8"))
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each comparison, as in `comparisons.csv`. Errors are fractions."""
        return as_frame(self.rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Page:
    """A report's parts.

    Attributes:
        notes: What changes the meaning of a verdict, and so stands beside it.
        background: The other notes, which the terminal does not show.
        details: A second table, or empty.
        figures: For each, its caption, a PNG in base 64, and whether it needs the page's width.
    """

    title: str
    verdicts: list[str]
    notes: list[str]
    background: list[str]
    table: Table
    details: Table
    details_title: str
    figures: Sequence[tuple[str, str, bool]] = ()

    def as_report(self, comparisons: list[Comparison], rows: list[Row], path: Path) -> Report:
        summary = [as_text(self.table), "\n".join(self.verdicts), "\n".join(self.notes)]
        is_short = 0 < len(self.details) <= _DETAILS_IN_TEXT
        details = f"{self.details_title}:\n{as_text(self.details)}" if is_short else ""
        return Report(
            comparisons=comparisons,
            summary="\n\n".join(filter(None, summary)),
            text="\n\n".join(filter(None, [*summary, "\n".join(self.background), details])),
            path=path,
            rows=rows,
        )


def with_figures(page: Page, figures: Iterable[Any], folder: Path, labels: Sequence[str]) -> Page:
    """Draws `(name, caption, figure)` triples, which show these labels, into `folder/figures`."""
    import matplotlib
    from matplotlib import font_manager

    from jaxdrop.analysis import style

    (folder / "figures").mkdir(exist_ok=True)
    drawn = []
    with matplotlib.rc_context(style.RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Once is enough: see the note.
        for name, caption, figure in figures:
            for kind in ("png", "pdf"):
                picture = io.BytesIO()
                figure.savefig(picture, format=kind)
                figure.set_layout_engine(None)  # It is laid out now, and that is half the work.
                write_atomically(folder / "figures" / f"{name}.{kind}", picture.getvalue())
                if kind == "png":
                    is_wide = figure.get_figwidth() > style.COLUMN_INCHES
                    drawn.append((caption, base64.b64encode(picture.getvalue()).decode(), is_wide))
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    lacks_letters = drawn and not all(font.get_char_index(ord(c)) for c in "".join(labels))
    note = ["The figures' font lacks some letters; set matplotlib's font.family."]
    return dataclasses.replace(
        page, figures=drawn, notes=page.notes + (note if lacks_letters else [])
    )


def write_page(page: Page, folder: Path, **provenance: object) -> Path:
    import jinja2

    loader = jinja2.PackageLoader("jaxdrop.analysis", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    path, text = folder / "report.html", template.render(**vars(page), **provenance)
    write_atomically(path, text)
    return path


def remove_figures(folder: Path) -> None:
    """Those that the folder's page shows, which the next may not replace. Other files stay."""
    page = (folder / "report.html").read_bytes() if (folder / "report.html").exists() else b""
    for picture in folder.glob("figures/*.png"):
        if b'base64,%b"' % base64.b64encode(picture.read_bytes()) in page:
            picture.with_suffix(".pdf").unlink(missing_ok=True)
            picture.unlink()
