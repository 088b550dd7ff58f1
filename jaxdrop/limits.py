"""The largest inputs that jaxdrop accepts. Past them it refuses before allocating."""

import numpy as np

from jaxdrop.errors import InputError

RUNS = 100_000
WIDTH = 65_536
LAYERS = 100
TRIALS = 1024
SAMPLES = 100_000  # Monte-Carlo passes.
CLASSES = 10_000
VOCABULARY = 2**20
CHARACTERS = 2**27  # Of a text.
REPORTED_TARGETS = 100  # More get no figures of their own.
STEPS = 2**31 - 1  # A run counts its steps in an int32.
SEED = 2**32 - 1
DATA_VALUES = 2**31  # 8 GiB as float32.
LARGEST = np.finfo(np.float32).max
TABLE_BYTES = 2**30  # Unpacked.
CATEGORIES = 100  # Of one column; rarer values share the code of unseen ones.


def check(amount: int, limit: int, what: str, remedy: str) -> None:
    if amount > limit:
        raise InputError(f"{amount:,} {what} is past the limit of {limit:,}. {remedy}")
