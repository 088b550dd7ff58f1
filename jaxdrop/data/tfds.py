"""Classification sets from the TFDS catalogue, as arrays."""

import math
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

from jaxdrop import limits
from jaxdrop.data.dataset import SPLITS
from jaxdrop.errors import InputError


def read_tfds(name: str, data_dir: Path | None) -> dict[str, np.ndarray]:
    builder = _prepared(name, data_dir)
    info = builder.info
    inputs, target = info.supervised_keys or (None, None)
    label = info.features[target] if isinstance(inputs, str) else None
    if not isinstance(label, tfds.features.ClassLabel):
        raise InputError(
            f"tfds:{name} is not a set of inputs with class labels. Choose one that is."
        )
    shape = info.features[inputs].shape
    if not isinstance(shape, tuple) or None in shape or not shape:
        raise InputError(
            f"The examples of tfds:{name} are not arrays of one shape. Resize or encode them, "
            "and pass them as an .npz file."
        )
    splits = [split for split in SPLITS if split in info.splits]
    if "train" not in splits:
        raise InputError(f"tfds:{name} has no split named train. Export it to an .npz file.")
    size = math.prod(shape) * sum(info.splits[split].num_examples for split in splits)
    limits.check(size, limits.DATA_VALUES, f"feature values in tfds:{name}", "Use a smaller set.")

    arrays = {}
    names = np.array(label.names)
    for split in splits:
        if info.file_format.value == "array_record":
            examples = list(builder.as_data_source(split=split))
        else:
            examples = list(tfds.as_numpy(builder.as_dataset(split=split)))
        labels = np.array([example[target] for example in examples])
        if labels.min() >= 0:  # TFDS marks a split whose labels are withheld with -1.
            arrays[f"x_{split}"] = np.stack([example[inputs] for example in examples])
            arrays[f"y_{split}"] = names[labels]
    return arrays


def _prepared(name: str, data_dir: Path | None) -> tfds.core.DatasetBuilder:
    """The builder of a set that is on disk, preparing it first if it is not."""
    try:
        try:
            builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
        except tfds.core.DatasetNotFoundError:
            import tensorflow  # type: ignore

            builder = tfds.builder(name, data_dir=data_dir, file_format="array_record")
            builder.download_and_prepare()
        if builder.info.file_format.value != "array_record":
            import tensorflow  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"tfds:{name} is not prepared as array_record in {data_dir or 'the TFDS folder'}, "
            f"and anything else needs more packages ({error}). Install jaxdrop's tfds extra, or "
            "set --data_dir to where it is prepared."
        ) from error
    except Exception as error:  # Each set's preparation fails in its own ways.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"TFDS could not prepare {name}: {cause} Check the name and the network."
        ) from error
    return builder
