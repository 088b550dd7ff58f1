"""What `--trials` searches where nothing sets a value."""

from collections.abc import Collection, Mapping

from jaxdrop.store.points import Point
from jaxdrop.store.ranges import Range, between

DEFAULT_RANGES = {
    "learning_rate of momentum": between(0.001, 2, scale="log"),
    "learning_rate of momentum for numbers": between(0.0005, 0.7, scale="log"),
    # Damping multiplies the rate by 1 - momentum, which is a tenth by default.
    "learning_rate of damped": between(0.01, 20, scale="log"),
    "learning_rate of damped for numbers": between(0.005, 7, scale="log"),
    "learning_rate of adamw": between(0.0002, 0.6, scale="log"),
    "learning_rate of adamw for numbers": between(0.0001, 0.3, scale="log"),
    "weight_decay of momentum": between(1e-5, 0.1, scale="log"),
    "weight_decay of damped": between(1e-5, 0.1, scale="log"),
    # AdamW multiplies its decay by a smaller rate, and by no momentum.
    "weight_decay of adamw": between(0.001, 10, scale="log"),
    "input_keep": between(0.7, 1),
    "hidden_keep": between(0.4, 1),
}


def with_default_ranges(
    point: Point, given: Collection[str], numbers: bool, ranges: Mapping[str, Range]
) -> Point:
    """`given` names the settings that were asked for. `ranges` is like `DEFAULT_RANGES`."""
    rule = "damped" if point["momentum_form"] == "damped" else point["optimizer"]
    searched = {
        "learning_rate": ranges[f"learning_rate of {rule}{' for numbers' if numbers else ''}"],
        "weight_decay": ranges[f"weight_decay of {rule}"],
    }
    # Under fixed_count a keep decides shapes.
    if point["model"] == "mlp" and point["keep"] is None and point["noise"] != "fixed_count":
        searched |= {name: ranges[name] for name in ("input_keep", "hidden_keep")}
    return point | {name: searched[name] for name in searched if name not in given}
