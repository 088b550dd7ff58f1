"""The questions about data that has been read and is yet to be split. No value is changed here."""

import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxdrop.core.tasks import PADDING, TASKS
from jaxdrop.data import copies, gap_codes, leaks
from jaxdrop.data.doubts import Doubt, Given, flag, refuse
from jaxdrop.data.examples import Examples
from jaxdrop.data.tables.encoding import is_categorical
from jaxdrop.data.tables.identifiers import FEW, counts_rows, id_kind
from jaxdrop.errors import InputError, listed

_NOT_A_FEATURE = {"ignore_columns", "group_column"}


class Reading(NamedTuple):
    """What the reader of the data knows beside the examples.

    Attributes:
        given: The options that name columns, with the names as the data spells them.
        doubts: Those that the cells raised.
        left_out: The columns that it left out by itself.
    """

    given: Given
    doubts: Sequence[Doubt] = ()
    left_out: Sequence[pd.Series] = ()


def inspected(examples: Examples, reading: Reading, group_copies: bool | None) -> Examples:
    """Refuses data that leaves a doubt. Else returns it, with its copies grouped."""
    train, doubts = examples.xs["train"], list(reading.doubts)
    if TASKS[examples.task].takes_ids:
        _refuse_unshifted(train, examples.targets[: len(train)])
    elif train.ndim == 2:
        doubts = _about_columns(examples, reading)
    doubts += _about_targets(examples, reading.given)

    numbers = np.concatenate([_as_numbers(x) for x in examples.xs.values()])
    order = np.argsort(np.argsort(np.nanmean(numbers, axis=0, dtype=float), kind="stable"))
    hashes = copies.row_hashes(numbers, order)
    if group_copies is None:
        doubts += _about_copies(examples, numbers[: len(train)], hashes[: len(train)], doubts)
    doubts = [_fitted_to(examples, doubt, reading.given) for doubt in doubts]
    refuse(examples.name, doubts, reading.given)

    examples = dataclasses.replace(examples, sketch=copies.sketch(hashes, examples.targets))
    repeats = len(hashes) - len(pd.unique(hashes))
    if group_copies is False or not repeats:
        return examples
    if group_copies is None and copies.coincide_by_chance(numbers, repeats):
        return examples
    return _with_copies_grouped(examples, hashes, every=bool(group_copies))


def _columns(examples: Examples, split: str) -> list[pd.Series]:
    table = pd.DataFrame(examples.xs[split], copy=False)
    names = examples.columns or map(str, range(table.shape[1]))
    return [column.rename(name) for name, (_, column) in zip(names, table.items(), strict=True)]


def _about_columns(examples: Examples, reading: Reading) -> list[Doubt]:
    given, doubts = reading.given, list(reading.doubts)
    has_role = {*given.get("number_columns", ()), *given.get("text_columns", ())}
    # Whichever way such a doubt is answered, its column gets a role.
    of_roles = (doubt for doubt in doubts if all("_column" in option for option in doubt.answers))
    has_role |= {name for doubt in of_roles for name in doubt.columns}
    others = [_columns(examples, split) for split in examples.xs if split != "train"]
    columns = []
    for i, column in enumerate(_columns(examples, "train")):
        if column.name in has_role:
            continue
        if not is_categorical(column):
            is_code, codes = _gap_codes(column, [held_out[i] for held_out in others])
            doubts += [gap_codes.doubt_about(str(column.name), codes)] if len(codes) else []
            column = column.mask(is_code) if len(codes) else column
        columns.append(column)
    if given.get("feature_columns"):  # That they are features has been said.
        return doubts

    of_people = list(leaks.people(examples, columns, reading.left_out))
    of_ids = list(_about_ids(columns, of_people)) if examples.columns else []
    asked = {name for doubt in (*of_people, *of_ids) for name in doubt.columns}
    unasked = [column for column in columns if column.name not in asked]
    return [*of_people, *of_ids, *doubts, *leaks.giveaways(examples, unasked)]


def _gap_codes(column: pd.Series, held_out: Sequence[pd.Series]) -> tuple[np.ndarray, np.ndarray]:
    """Which training cells seem to be codes, and all such values. Training sets the range."""
    values = column.to_numpy()
    ends = [[part.min(), part.max()] for part in (column, *held_out)]
    if column.isna().all() or not gap_codes.are_codes(np.array(ends)).any():
        return np.zeros(len(values), bool), values[:0]
    is_code = gap_codes.among(values)
    low, high = float(column[~is_code].min()), float(column[~is_code].max())
    later = [part[gap_codes.far_codes(part.to_numpy(), low, high)] for part in held_out]
    return is_code, np.concatenate([values[is_code], *later])


def _about_ids(columns: Sequence[pd.Series], of_people: Sequence[Doubt]) -> Iterator[Doubt]:
    """A table's reader has already set aside those that surely are ids."""
    asked = {name for doubt in of_people for name in doubt.columns}
    for column in (column for column in columns if column.name not in asked):
        name = str(column.name)
        if counts_rows(column):
            answers = {"ignore_columns": "it counts the rows", "number_columns": "it is a measure"}
            yield Doubt((name,), "is a run of whole numbers, each once", answers)
        elif id_kind(column):
            answers = {
                "group_column": "new rows will have other ids",
                "text_columns": "they will have the same ones",
                "ignore_columns": "the column is not needed, and its rows may be parted",
            }
            yield Doubt((name,), "is named as an id", answers)


def _about_targets(examples: Examples, given: Given) -> Iterator[Doubt]:
    if not TASKS[examples.task].standardised:
        return
    targets = examples.targets.reshape(len(examples.targets), -1).T
    names = given.get("label_columns") or examples.target_names or ["y"]
    for name, y in zip(names, targets, strict=False):
        if name not in given.get("number_columns", ()) and (is_code := gap_codes.among(y)).any():
            finding = (
                f"is the target, and at row {is_code.argmax()} (counted from 0) it is "
                f"{y[is_code][0]:g}, far from the others. If that marks a gap, remove such rows"
            )
            yield Doubt((name,), finding, {"number_columns": "it is a real value"})


def _about_copies(
    examples: Examples, numbers: np.ndarray, hashes: np.ndarray, doubts: Sequence[Doubt]
) -> Iterator[Doubt]:
    """Also if the copies would show only once a column in doubt is left out."""
    may_go = {name for d in doubts if d.answers.keys() & _NOT_A_FEATURE for name in d.columns}
    stay = [i for i, name in enumerate(examples.columns) if name not in may_go]
    views = [(numbers, hashes)]
    if may_go and stay:
        views.append((numbers[:, stay], copies.row_hashes(numbers[:, stay])))
    for x, of_rows in views:
        repeats = len(x) - len(pd.unique(_without_commonplace(of_rows)))
        if 2 * repeats >= len(x) and not copies.coincide_by_chance(x, len(x) - len({*of_rows})):
            answers = {
                "group_copies": "they are one record many times, and must stay together",
                "nogroup_copies": "they are independent cases, and new ones will repeat them too",
            }
            if not _can_be_groups(pd.Series(of_rows)):
                del answers["group_copies"]
            yield Doubt((), f"{repeats:,} of the {len(x):,} rows repeat others' features", answers)
            return


def _fitted_to(examples: Examples, doubt: Doubt, given: Given) -> Doubt:
    """With only the answers that can be taken on this data, and with what else they would do."""
    if not examples.is_table:
        return doubt.for_arrays()
    answers, table = dict(doubt.answers), examples.xs["train"]
    is_feature = doubt.columns and list(table.columns).count(doubt.columns[0]) == 1
    if "group_column" in answers and is_feature and not _can_be_groups(table[doubt.columns[0]]):
        del answers["group_column"]
    if "group_column" in answers and examples.groups is not None:
        answers["group_column"] += " (the present groups then go)"
    if "missing_values" not in answers:
        return doubt._replace(answers=answers)
    numbers = pd.to_numeric(pd.Series(doubt.gaps), errors="coerce").dropna().tolist()
    ordinary = [
        repr(name)
        for name, column in table.select_dtypes("number").items()
        if (column.isin(numbers) & ~gap_codes.among(column.to_numpy())).any()
    ]
    if ordinary:
        answers["missing_values"] += f", also in {listed(ordinary)}"
    # A target with a role is taken whole, so that a class "none" is no gap.
    if {gap.lower() for gap in doubt.gaps} & {name.lower() for name in examples.classes}:
        whole = flag("text_columns", [*given["text_columns"], *given["label_columns"]])
        doubt = doubt._replace(beside_gaps=f"{doubt.beside_gaps} {whole}".strip())
    elif not examples.classes and np.isin(examples.targets, numbers).any():
        whole = flag("number_columns", [*given["number_columns"], *given["label_columns"]])
        doubt = doubt._replace(beside_gaps=f"{doubt.beside_gaps} {whole}".strip())
    return doubt._replace(answers=answers)


def _can_be_groups(values: pd.Series) -> bool:
    sizes = values.value_counts()
    return len(sizes) >= FEW and 1 < sizes.max() < len(values) / 3


def _as_numbers(x: Any) -> np.ndarray:
    """`[rows, columns]`. A category is a number that follows from its name."""
    if not isinstance(x, pd.DataFrame):
        return x.reshape(len(x), -1)
    x = x.set_axis(range(x.shape[1]), axis=1)
    for i in (i for i, dtype in x.dtypes.items() if dtype == "category"):
        codes = [zlib.crc32(name.encode()) >> 8 for name in x[i].cat.categories]
        x[i] = np.array(codes, np.float32)[x[i].cat.codes]
    return x.to_numpy()


def _without_commonplace(hashes: np.ndarray) -> np.ndarray:
    """A number for each kind of row. One that fills a twentieth of the data is no copy.

    New data will be full of such a row too, so each time it occurs it gets a number of its own.
    """
    kinds = pd.factorize(hashes)[0]
    is_commonplace = np.bincount(kinds)[kinds] > max(len(kinds) / 20, 10)
    return np.where(is_commonplace, len(kinds) + np.arange(len(kinds)), kinds)


def _with_copies_grouped(examples: Examples, hashes: np.ndarray, every: bool) -> Examples:
    kinds = pd.factorize(hashes)[0] if every else _without_commonplace(hashes)
    if not (repeats := len(kinds) - len(pd.unique(kinds))):
        return examples
    keys = [kinds] if examples.groups is None else [examples.groups, kinds]
    said = f"{repeats:,} rows repeat others, and stay on their side of every split"
    return dataclasses.replace(
        examples, groups=copies.linked(keys), account={**examples.account, "copies": said}
    )


def _refuse_unshifted(x: np.ndarray, y: np.ndarray) -> None:
    def repeat(inputs: np.ndarray, targets: np.ndarray) -> bool:
        counted = targets != PADDING
        return bool(counted.any() and np.mean(inputs == targets, where=counted) > 0.99)

    if x.shape != y.shape or repeat(x[:, 1:], y[:, :-1]):
        return
    if (same := repeat(x, y)) or repeat(x[:, :-1], y[:, 1:]):
        raise InputError(
            f"The targets are {'the inputs' if same else 'the inputs before them'}, so a model "
            "could read its answers. To predict the next token, give ids[:, :-1] as the inputs and "
            "ids[:, 1:] as the targets."
        )
