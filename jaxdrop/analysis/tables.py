"""The study's table, as plain text, Markdown and LaTeX. Users' names stay text in each."""

import re
import textwrap

from jaxdrop.analysis.choose import Group, describe, in_words
from jaxdrop.analysis.compare import Comparison
from jaxdrop.analysis.study import Study
from jaxdrop.analysis.wording import coverage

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
    criterion = study.criterion
    named = f"{criterion.name} %" if criterion.unit == "%" else criterion.name
    what = "%" if criterion.metric == "error" else named
    header = [
        *("arm", "most chosen" if study.folds else "chosen", "seeds", "diverged", "unfinished"),
        *(f"{split} {what} ± sd" for split in ("validation", "test")),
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
            *(_mean_and_sd(group, split) for split in ("validation", "test")),
        ]
        own = comparisons.get(group.label, [])
        role = "baseline" if study.comparisons and group.arm == study.baseline else ""
        ambiguous = len(own) > 1 or "epochs=" in group.label
        for end in [_judgement(study, c, ambiguous) for c in own] or [["", "", role]]:
            rows.append(start + end)
    filled = [i for i in range(len(header)) if any(row[i] for row in rows)]
    return [[row[i] for i in filled] for row in (header, *rows)]


def caption(study: Study) -> str:
    counts = sorted({len(group.runs) for group in study.groups})
    seeds = f"{counts[0]} to {counts[-1]}" if counts[1:] else counts[0]
    epoch = "best validation" if study.criterion.best else "last"
    text = f"Mean {study.criterion.name} at the {epoch} epoch, over {seeds} seeds"
    text += f" in {study.folds} folds." if study.folds else "."
    if covered := sorted({coverage(study, c.covers) for c in study.comparisons}):
        text += (
            f" Differences are paired by seed; their 95% intervals cover {' or '.join(covered)}."
        )
    return text


def _mean_and_sd(group: Group, split: str) -> str:
    if not (found := group.on(split)):
        return ""
    mean, sd = (group.criterion.number(x, found.mean) for x in (found.mean, found.sd))
    return f"{mean} ± {sd}" if found.n > 1 else mean


def _judgement(study: Study, comparison: Comparison, name_baseline: bool) -> list[str]:
    needs = f" (needs {comparison.seeds_needed:,} seeds)" if comparison.seeds_needed else ""
    return [
        comparison.baseline if name_baseline else "",
        study.criterion.interval(comparison.difference) if comparison.difference else "",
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


def as_latex(table: Table, caption: str) -> str:
    """A float that needs only booktabs. With graphicx too, a wide one shrinks to fit."""

    def escaped(text: str) -> str:
        text = in_words(text).translate(str.maketrans(_LATEX))
        return re.sub(r"(?<![\w.])-(?=\d)", "$-$", text)

    def stacked(text: str) -> str:
        lines = map(escaped, textwrap.wrap(text, 14))
        return r"\begin{tabular}[b]{@{}l@{}}" + r"\\".join(lines) + r"\end{tabular}"

    rows = [[escaped(re.sub(r" \(needs .*", "", cell)) for cell in row] for row in table[1:]]
    header, *body = (" & ".join(row) + r" \\" for row in ([*map(stacked, table[0])], *rows))
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx, a wide table shrinks to fit.",
        *(r"\begin{table}", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"),
        rf"\caption{{{escaped(caption)}}}",
        rf"\sbox0{{\begin{{tabular}}{{{'l' * len(table[0])}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        *(r"\makebox[\linewidth]{\usebox0}", r"\end{table}", ""),
    ]
    return "\n".join(lines)
