"""The words that options take, apart from JAX so that the flags can list them at once."""

ACTIVATIONS = ("relu", "sigmoid", "tanh")  # Functions of `jax.nn`.
PER = ("example", "batch")
PRECISIONS = ("float32", "tensorfloat32", "bfloat16")
SCALES = ("auto", "none", "unit", "standard")
SCALINGS = ("test", "train")
TASKS = ("classification", "regression", "multilabel", "tokens")
DECIMALS = ("point", "comma")
SELECTIONS = ("last", "best")
COVERS = ("examples", "seeds")
THEN = "--then"  # In a flag file, it ends one command and starts the next.
DEFAULTS = "--defaults"  # The flags after it are the defaults that a folder's runs had.
FIXED_SHAPES = (
    "A setting that changes shapes, such as a width or a keep under fixed_count, cannot be "
    "searched. List its values as an axis, and name it in --tune (tune=)."
)
SPLIT_KEEP = ("input_keep", "hidden_keep")
