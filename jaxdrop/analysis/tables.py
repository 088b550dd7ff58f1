"""The study's table, as plain text, Markdown and LaTeX. Users' names stay text in each."""

import re

from jaxdrop.analysis.groups import Group, describe
from jaxdrop.analysis.study import Comparison, Study, interval

Table = list[list[str]]  # The first row is the header.
_LATEX = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # After a line break these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
} | {symbol: "\\" + symbol for symbol in "&%$#_{}"}


def study_table(study: Study) -> Table:
    """A row for each comparison and each group without one. Empty columns are left out."""
    header = [
        *("arm", "chosen", "seeds", "diverged", "unfinished", "validation % ± sd", "test % ± sd"),
        *("against", "difference (95% interval)", "verdict"),
    ]
    comparisons: dict[str, list[Comparison]] = {}
    for comparison in study.comparisons:
        comparisons.setdefault(comparison.label, []).append(comparison)
    rows = []
    for group in study.groups:
        start = [
            group.label,
            describe(group.tuned),
            str(len(group.runs)),
            *(str(group.count(status) or "") for status in ("diverged", "unfinished")),
            *(_spread(group, f"{split}_error") for split in ("validation", "test")),
        ]
        own = comparisons.get(group.label, [])
        role = "baseline" if study.comparisons and group.arm == study.baseline else ""
        for end in [_judgement(c, len(own) > 1) for c in own] or [["", "", role]]:
            rows.append(start + end)
    filled = [i for i in range(len(header)) if any(row[i] for row in rows)]
    return [[row[i] for i in filled] for row in (header, *rows)]


def _spread(group: Group, metric: str) -> str:
    if not (error := group.estimate(metric)):
        return ""
    return f"{100 * error.mean:.2f}" + (f" ± {100 * error.sd:.2f}" if error.n > 1 else "")


def _judgement(comparison: Comparison, name_baseline: bool) -> list[str]:
    needs = f" (needs {comparison.seeds_needed:,} seeds)" if comparison.seeds_needed else ""
    return [
        comparison.baseline if name_baseline else "",
        interval(comparison.difference) if comparison.difference else "",
        comparison.verdict + needs,
    ]


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        return re.sub(r"[\\`*|\[\]$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, *rows = ([escape(cell) for cell in row] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def as_latex(table: Table) -> str:
    header, *rows = (
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in table
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])
