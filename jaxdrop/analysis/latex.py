"""A table that is ready to paste into a paper. Users' names stay text."""

import re
import textwrap
from collections.abc import Collection

_LEVEL_COLUMNS = 12  # With more, their headings are turned, so that the table shrinks less.
_ESCAPES = {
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
_AS_PUBLISHED = {
    "adamw": "AdamW",
    "batch_norm": "BatchNorm",
    "dropconnect": "DropConnect",
    "gaussian": "Gaussian dropout",
    "masked": "Masked update",
    "max_norm": "Max-norm",
    "rdrop": "R-Drop",
    "sam": "SAM",
}
_NUMBERS = re.compile(r"[-+]?\d[-+\d.,%()± to]*|")


def readable(name: str) -> str:
    """An arm's or a data set's name, as a paper would print it.

    >>> readable("sam+input_noise")
    'SAM + Input noise'
    """
    parts = [_AS_PUBLISHED.get(part, part.replace("_", " ")) for part in name.split("+")]
    return " + ".join(part[:1].upper() + part[1:] for part in parts)


def as_latex(
    table: list[list[str]], caption: str, label: str, bold: Collection[tuple[int, int]] = ()
) -> str:
    """A float that needs only booktabs. `bold` has the row and column of some cells."""
    header, *rows = table
    columns = [[row[i] for row in rows] for i in range(len(header))]
    sides = "".join("r" if all(map(_NUMBERS.fullmatch, column)) else "l" for column in columns)
    is_wide = len(header) > _LEVEL_COLUMNS
    cells = [[_escaped(text) for text in row] for row in rows]
    for row, column in bold:
        cells[row - 1][column] = rf"{{\bfseries\boldmath {cells[row - 1][column]}}}"
    headings = [_heading(text, side, is_wide) for text, side in zip(header, sides, strict=True)]
    top, *body = (" & ".join(row) + r" \\" for row in (headings, *cells))
    lines = [
        r"% Needs \usepackage{booktabs}. With graphicx, a wide table shrinks to fit.",
        *(r"\begin{table}", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"),
        *[r"\providecommand{\rotatebox}[2]{#2}"] * is_wide,
        *(rf"\caption{{{_escaped(caption)}}}", rf"\label{{tab:{label}}}", r"\smallskip"),
        rf"\sbox0{{\begin{{tabular}}{{{sides}}}",
        *(r"\toprule", top, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        *(r"\makebox[\linewidth]{\usebox0}", r"\end{table}", ""),
    ]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    text = text.translate(str.maketrans(_ESCAPES))
    return re.sub(r"(?<![\w.])-(?=\d)", "$-$", text)


def _heading(text: str, side: str, is_turned: bool) -> str:
    if is_turned and side == "r":
        return rf"\rotatebox{{90}}{{{_escaped(text)}}}"
    lines = [_escaped(line) for line in textwrap.wrap(text, 14, break_long_words=False)]
    joined = r"\\".join(lines)
    if not lines[1:]:
        return joined
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}"
