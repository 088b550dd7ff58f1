"""A sheet's columns as features, target and groups. All its problems are reported at once."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxdrop import limits
from jaxdrop.choices import DECIMALS
from jaxdrop.data import cells
from jaxdrop.data.encoding import Column, is_text
from jaxdrop.data.examples import Examples, with_targets
from jaxdrop.data.preprocessing import LARGEST
from jaxdrop.data.sheets import Sheet, read_sheet
from jaxdrop.errors import InputError, check_choice, listed, suggest, warn

_ID = re.compile(r"(?i:unnamed: \d+(\.\d+)?|level_0|index|id|row|#|no\.?|.*[ _]id)|.*[a-z]I[dD]")
_SHOWN_PROBLEMS = 20


class _Reader:
    """Reads a sheet's columns, and collects what is wrong with them."""

    def __init__(self, sheet: Sheet, mark: str) -> None:
        self.sheet, self._mark = sheet, mark
        self.problems: list[str] = []

    def position(self, name: str, role: str) -> int | None:
        names = self.sheet.names
        found = [i for i, own in enumerate(names) if own.casefold() == name.strip().casefold()]
        found = [i for i in found if names[i] == name and role != "label_column"] or found
        if len(found) == 1:
            return found[0]
        self.problems.append(
            f"It has {len(found)} columns named {name!r}. Keep one."
            if found
            else f"It has no column named {name!r} ({role}). {suggest(name, filter(None, names))}"
        )
        return None

    def check(self, i: int, bad: pd.Series, why: str) -> None:
        if bad.any():
            row, more = bad.idxmax(), bad.sum() - 1
            cell = self.sheet.frame[i][row]
            content = "is empty" if pd.isna(cell) or cell == "" else f"holds {str(cell).strip()!r}"
            others = f" (and {more:,} more rows)" if more else ""
            name = self.sheet.names[i] or str(i + 1)
            self.problems.append(f"row {row}, column {name!r} {content}{others}. {why}")

    def finish(self) -> None:
        if problems := self.problems[:_SHOWN_PROBLEMS]:
            more = [f"And {n} more."] if (n := len(self.problems) - len(problems)) else []
            joint = "\n  " if problems[1:] else " "
            raise InputError(joint.join([f"{self.sheet.name}:", *problems, *more]))

    def read(self, columns: Collection[int], numeric: Collection[int] = ()) -> dict[int, pd.Series]:
        """Each column as numbers or as categories. The `numeric` ones have no choice."""
        frame = self.sheet.frame
        texts = {i: cells.tidy(frame[i]) for i in columns if frame[i].dtype.kind not in "biuf"}
        fits = {i: cells.readings(text) for i, text in texts.items()}
        words = {i: (texts[i] != "") & ~(fit["."] | fit[","]) for i, fit in fits.items()}
        for i in list(texts):
            # A word or two among numbers is a slip. Many are categories, such as "5 or more".
            count, filled = words[i].sum(), (texts[i] != "").sum()
            if i not in numeric and count and (count > max(filled / 10, 2) or count >= filled / 2):
                if count < filled / 2:
                    name, row = self.sheet.names[i], words[i].idxmax()
                    warn(f"Column {name!r} is mostly numbers, but read as text: see row {row}.")
                del texts[i]
        decimal = self._decimal_mark(texts, fits)
        found = {}
        for i in columns:
            if i in texts:
                self.check(i, words[i], "The rest of it is numbers. Correct the cell, or empty it.")
                found[i] = cells.as_numbers(texts[i], decimal)
            elif i in fits:
                found[i] = cells.as_categories(frame[i])
                continue
            else:
                found[i] = _plain(frame[i])
            if found[i].dtype.kind == "f":
                self.check(i, found[i].abs() > LARGEST, "Give a finite number, or empty the cell.")
        return found

    def _decimal_mark(self, texts: dict[int, pd.Series], fits: dict[int, dict]) -> str:
        shown = {self._mark} if self._mark else self.sheet.marks | cells.marks_shown(texts.values())
        decimal = "," if shown == {","} else "."
        for i, text in texts.items():
            other = (fits[i]["."] | fits[i][","]) & ~fits[i][decimal]
            self.check(i, other, "Other cells have another decimal mark. Use one mark.")
            if not shown:
                unsure = cells.either_way(text, ",")
                unsure |= cells.either_way(text, ".") & self.sheet.semicolons
                why = "Its mark may be a decimal one, or group thousands."
                self.check(i, unsure, f"{why} Say which with --decimal=point or --decimal=comma.")
        return decimal


def _plain(numbers: pd.Series) -> pd.Series:
    """As a NumPy type that holds them exactly: float32 or smaller, else float64."""
    if isinstance(numbers.dtype, np.dtype) and np.can_cast(numbers.dtype, np.float32):
        return numbers.astype(np.uint8) if numbers.dtype == bool else numbers
    return numbers.astype(np.float64)


def _mark(decimal: str | None) -> str:
    return (
        "" if decimal is None else ".,"[DECIMALS.index(check_choice("decimal", decimal, DECIMALS))]
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The options of `load_dataset` that only tables have."""

    label_column: str
    feature_columns: Sequence[str] | None
    ignore_columns: Sequence[str]
    group_column: str | None
    group_copies: bool
    header: bool | None
    decimal: str | None


def read_table(source: Any, options: TableOptions, task: str, **rest: Any) -> Examples:
    o, mark = options, _mark(options.decimal)
    if o.feature_columns is not None and o.ignore_columns:
        raise InputError("Both feature_columns and ignore_columns are set. Use one or the other.")
    typed = [o.label_column] * (task != "regression") + [o.group_column or ""] * bool(
        o.group_column
    )
    reader = _Reader(read_sheet(source, [o.label_column], typed, o.header, mark), mark)
    names, frame = reader.sheet.names, reader.sheet.frame
    target = reader.position(o.label_column, "label_column")
    group = reader.position(o.group_column, "group_column") if o.group_column else None
    ignored = [reader.position(name, "ignore_columns") for name in o.ignore_columns]
    asked = [reader.position(name, "feature_columns") for name in o.feature_columns or ()]
    if target is None:
        reader.problems.append("Name the target with --label_column; see also --noheader.")
    elif target in asked:
        reader.problems.append(f"{o.label_column!r} is the target. Take it out of feature_columns.")
    reader.finish()
    assert target is not None

    chosen = [i for i in frame if i in asked or not (asked or i in (target, group, *ignored))]
    chosen = [i for i in chosen if names[i] or frame[i].notna().any()]
    numeric = [target] * (task == "regression")
    left_out = {} if asked else {i: why for i in chosen if (why := _as_an_id(names[i], frame[i]))}
    features = reader.read([i for i in chosen if i not in left_out] + numeric, numeric)
    targets = _targets(reader, target, features.pop(target, None))
    groups = None if group is None else cells.as_names(frame[group])
    if group is not None:
        reader.check(group, groups == "", "Every row needs a group. Fill it in.")
    reader.finish()
    left_out |= {i: why for i, c in features.items() if not asked and (why := _uselessness(c))}
    for i, why in sorted(left_out.items()):
        warn(
            f"Column {i + 1} ({names[i]!r}) of {reader.sheet.name} {why}, so it is left out. "
            "--feature_columns can bring it back."
        )
    kept = {i: column for i, column in features.items() if i not in left_out}
    if not kept:
        raise InputError(f"{reader.sheet.name} has no features. Add columns beside the target.")
    table = pd.DataFrame(kept, copy=False).set_axis([names[i] for i in kept], axis=1)

    text = {k: len(c.cat.categories) for k, c in table.items() if is_text(c)}
    if many := [name for name, count in text.items() if count > limits.CATEGORIES]:
        warn(f"Only the {limits.CATEGORIES} commonest values of {listed(many)} get a feature.")
    gaps = {k: n for k, c in table.items() if (n := (c == "" if is_text(c) else c.isna()).sum())}
    account = {
        "table": f"{len(table):,} rows, with the target {names[target]!r}",
        "features": listed(table.columns),
        "encoded": listed(f"{name} ({count} values)" for name, count in text.items()),
        "filled": listed(f"{name} ({count:,} cells)" for name, count in gaps.items()),
        "left out": listed(names[i] or i + 1 for i in frame if i in (*left_out, *ignored)),
    }
    if rest["scale"] == "auto" and (text or gaps or numeric):
        rest["scale"] = "standard"
    return with_targets(
        {"train": table},
        {"train": targets},
        task,
        groups=_groups(table, groups, o.group_copies),
        columns=tuple(table.columns),
        account={name: line for name, line in account.items() if line},
        **rest,
    )


def _targets(reader: _Reader, i: int, numbers: pd.Series | None) -> np.ndarray:
    raw = reader.sheet.frame[i]
    if numbers is not None:
        empty = numbers.isna() if raw.dtype.kind in "biuf" else cells.tidy(raw) == ""
        reader.check(i, empty, "Every row needs a target. Fill it in, or remove the row.")
        return numbers.to_numpy()
    labels = cells.as_names(raw)
    spellings = pd.Series(labels.unique().astype(str))
    folded = spellings.str.casefold()
    missing = labels.isin(spellings[folded.isin(cells.MISSING)])
    why = "That reads as a missing label. Fill it in, remove the row, or rename the class."
    reader.check(i, missing, why)
    respelt = labels.isin(spellings[folded.duplicated() & (spellings.str.len() > 1)])
    why = "An earlier label differs from it only in capitals. Spell each class one way."
    reader.check(i, respelt, why)
    if len(spellings) == 1:
        reader.problems.append(
            f"Column {reader.sheet.names[i]!r} holds the single class {spellings[0]!r} in every "
            "row. Name the column of classes with --label_column."
        )
    return labels.to_numpy(object)


def _as_an_id(name: str, column: pd.Series) -> str | None:
    """Why a column only tells rows apart, if it does."""

    def numbers(part: pd.Series) -> pd.Series:
        if part.dtype.kind not in "biuf":
            part = pd.to_numeric(part.astype("str").str.replace(",", "."), errors="coerce")
        return part.astype(np.float64)

    if (_ID.fullmatch(name) or not name) and not (numbers(column) % 1 > 0).any():
        distinct = column.nunique(dropna=False)
        if distinct == len(column):
            return "numbers the rows"
        if name and distinct > len(column) / 2:
            return "is an id, though some values repeat (--group_column keeps those rows together)"
        if name and distinct > 10:
            warn(f"Column {name!r} is named like an id, but used as a feature. See --group_column.")
    start = numbers(column.iloc[:10])
    if start.iloc[0] >= 0 and start.iloc[0] % 1 == 0 and (np.diff(start) == 1).all():
        return "numbers the rows" if (np.diff(numbers(column)) == 1).all() else None
    return None


def _uselessness(column: pd.Series) -> str | None:
    filled = (column != "" if is_text(column) else column.notna()).sum()
    if not filled:
        return "is empty"
    if is_text(column):
        values = column.cat.categories
        sentences = len(values) > 20 and np.mean(values.str.count(" ")) > 5
        if sentences or len(values) > max(filled / 2, 10):
            return "holds free text or nearly unique values"
    return None


def _copies(table: pd.DataFrame) -> np.ndarray:
    """A number that is equal for rows with equal features."""
    return pd.factorize(pd.util.hash_pandas_object(table, index=False))[0]


def _groups(table: pd.DataFrame, named: pd.Series | None, copies: bool) -> np.ndarray | None:
    from scipy import sparse

    own = None if named is None else pd.factorize(named)[0]
    if own is None or not copies:
        return _copies(table) if copies else own
    # Two groups that share a copy become one.
    rows = len(table)
    links = sparse.coo_array((np.ones(rows), (own, rows + _copies(table))), (2 * rows, 2 * rows))
    return pd.factorize(sparse.csgraph.connected_components(links, directed=False)[1][own])[0]


def warn_of_copies(examples: Examples, folds: int | None) -> None:
    rows, copies = examples.rows(folds, seed=1), _copies(examples.xs["train"])
    if count := np.isin(copies[rows["test"]], copies[rows["train"]]).sum():
        warn(
            f"{count:,} of {len(rows['test']):,} test rows also occur among the training rows, "
            "which rewards memorising. --group_copies keeps copies on one side of every split."
        )


def new_rows(
    source: Any, encoding: Sequence[Column], header: bool | None = True, decimal: str | None = None
) -> pd.DataFrame:
    """The columns that a trained model needs, found by name and read as they were in training."""
    wanted, mark = [column.name for column in encoding], _mark(decimal)
    text = [column.name for column in encoding if column.categories is not None]
    reader = _Reader(read_sheet(source, wanted, text, header, mark), mark)
    places = [reader.position(name, "it was a feature in training") for name in wanted]
    reader.finish()
    numeric = [i for i, name in zip(places, wanted, strict=True) if name not in text]
    found = reader.read(numeric, numeric)  # type: ignore[arg-type]
    for i, column in zip(places, encoding, strict=True):
        if i is not None and column.categories is None and column.fill is None:
            reader.check(i, found[i].isna(), "This folder has no value to fill it with.")
    reader.finish()
    frame = reader.sheet.frame
    if len(frame) and (blank := frame.index[-1] - frame.index[0] + 1 - len(frame)):
        warn(f"{reader.sheet.name} has {blank:,} blank rows among the others, which get no answer.")
    columns = [found[i] if i in found else cells.as_categories(frame[i]) for i in places]
    return pd.concat(columns, axis=1).set_axis(wanted, axis=1)
