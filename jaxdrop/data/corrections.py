"""Why a file may read differently from when a run folder was made of it."""

import numpy as np

from jaxdrop.data.dataset import Dataset

_FINAL = "That is now corrected, and no flag brings it back."


def why_read_differently(old_columns: list[str], data: Dataset) -> str:
    """What to add, with its leading space, to the refusal of a folder whose checksum differs.

    `old_columns` are the features' names in the folder. It is empty if no correction applies.
    """
    fitted, old = data.preprocessing, set(old_columns)
    for column in fitted.encoding:
        if column.categories is None:
            continue
        if column.name in old:
            return (
                f" The folder's runs took {column.name!r} for numbers, and it is now read as "
                "categories. To grow the folder, store that column as plain numbers."
            )
        codes = [name for name in column.features if "." in name and name not in old]
        if any(name.rstrip("0").removesuffix(".") in old for name in codes):
            merged = f"codes of {column.name!r} that differ as 250.0 and 250.00 do"
            return f" The folder's runs merged {merged}. {_FINAL}"

    # An encoded feature is named column=value.
    names = {column.name for column in fitted.encoding}
    sources = list(dict.fromkeys(n if n in names else n.partition("=")[0] for n in old_columns))
    if sources and set(sources) != names:
        return f" To grow it on the columns that it had, add --feature_columns={','.join(sources)}."

    causes = []
    if fitted.scale in ("standard", "unit") and _has_unscaled_constant(data):
        causes.append("scaled up a feature that is constant but for rounding")
    if fitted.origins:
        causes.append("lost a feature's spread to float32")
    if data.name == "table" or data.name.lower().endswith((".xlsx", ".parquet")):
        causes.append("read typed numbers as text with a decimal comma")
    if causes:
        return f" If the data is the same, the folder's runs {', or '.join(causes)}. {_FINAL}"
    return " If the file is the same, --decimal=point reads it as it was read then." if old else ""


def _has_unscaled_constant(data: Dataset) -> bool:
    fitted = data.preprocessing
    unscaled = np.flatnonzero(np.asarray(fitted.divisor) == 1)
    spreads = np.ptp(np.asarray(data.train.x)[:, unscaled], axis=0)
    return bool((spreads <= 1e-5 * np.maximum(np.abs(fitted.offset[unscaled]), 1)).any())
