"""A plain text as examples of next-character prediction."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxdrop import limits
from jaxdrop.core.tasks import PADDING
from jaxdrop.data import row_assignment
from jaxdrop.errors import InputError, warn

SUFFIXES = (".txt", ".txt.gz")
CONTEXT = 64
UNKNOWN = "<unknown>"
# Neighbouring windows share a subject, so intervals count passages. A fifth of them are tested.
PASSAGES = 100


def is_text(source: Any) -> bool:
    return isinstance(source, str | Path) and str(source).lower().endswith(SUFFIXES)


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path of the text.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(limits.CHARACTERS + 1)
    except (UnicodeDecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    limits.check(len(text), limits.CHARACTERS, f"characters or more in {path}", "Use a part of it.")
    if not text:
        raise InputError(f"{path} is empty. Check the path of the text.")
    return text


def cut(text: str, context: int) -> dict[str, str]:
    """The training, validation and test text, in that order."""
    if not (isinstance(context, int | np.integer) and context > 1):
        raise InputError(f"context is {context!r}. Give a whole number of 2 or more characters.")
    test = len(text) - math.ceil(row_assignment.TEST_SHARE * len(text))
    validation = test - math.ceil(row_assignment.VALIDATION_SHARE * test)
    if test - validation <= context:
        raise InputError(
            f"A text of {len(text):,} characters leaves {test - validation:,} for validation, "
            f"which fill no window of {context:,}. Use more text, or a smaller --context."
        )
    return {"train": text[:validation], "validation": text[validation:test], "test": text[test:]}


def ids_of(text: str, alphabet: str, where: str) -> np.ndarray:
    """Each character's place in the alphabet. Those that it lacks share the id after its last."""
    codes, known = (np.frombuffer(s.encode("utf-32-le"), np.uint32) for s in (text, alphabet))
    table = np.full(max(codes.max(), known.max()) + 1, len(known), np.int32)
    table[known] = np.arange(len(known))
    ids = table[codes]
    if (unknown := np.mean(ids == len(known))) > 0.01:
        warn(f"{unknown:.0%} of {where} is characters that training lacks, which share one id.")
    return ids


def windows(ids: np.ndarray, context: int, filler: int) -> np.ndarray:
    """`[windows, context]`, side by side. The last is filled up."""
    return np.pad(ids, (0, -len(ids) % context), constant_values=filler).reshape(-1, context)


def next_characters(
    parts: dict[str, str], alphabet: str, context: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], np.ndarray]:
    """Each part's inputs and targets, and the passage of every window."""
    per_passage = math.ceil(sum(map(len, parts.values())) / (context * PASSAGES))
    xs, ys, passages = {}, {}, np.empty(0, int)
    for split, text in parts.items():
        ids = ids_of(text, alphabet, f"the {split} text")
        xs[split] = windows(ids[:-1], context, len(alphabet))
        ys[split] = windows(ids[1:], context, PADDING)
        # That character starts the next passage, which a fold may put in another split.
        ys[split][per_passage - 1 : -1 : per_passage, -1] = PADDING
        in_part = np.arange(len(xs[split])) // per_passage
        passages = np.append(passages, passages.max(initial=-1) + 1 + in_part)
    return xs, ys, passages
