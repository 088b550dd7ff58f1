"""Each built-in setting, once. Its flag, default, check and column follow from here."""

import dataclasses

from jaxdrop.choices import ACTIVATIONS, PER, SCALINGS
from jaxdrop.settings import values as v


@dataclasses.dataclass(frozen=True)
class Setting:
    default: str
    parse: v.Parser
    help: str


SETTINGS = {
    "model": Setting("mlp", v.one_of(("mlp", "softmax", "logistic")), "mlp, softmax or logistic."),
    "hidden": Setting("1000/1000", v.per_layer(v.count), "The MLP's hidden widths."),
    "activation": Setting("relu", v.one_of(ACTIVATIONS), "relu, sigmoid or tanh."),
    "init_scale": Setting(
        "none",
        v.or_word(v.non_negative),
        "Standard deviation of the initial weights. none is He's for the MLP, else 0.01.",
    ),
    "positive_class": Setting(
        "none",
        v.or_word(str),
        "The class that logistic regression tells from the rest. none is the second of two "
        "classes, or the first of more.",
    ),
    "keep": Setting(
        "none",
        v.or_word(v.one_or_per_layer(v.keep)),
        "The probability of staying on at every site at once: 0.8/0.5/0.5, or 1 for no noise.",
    ),
    "input_keep": Setting(
        "none", v.or_word(v.keep), "The inputs' keep. none is 0.8 for the MLP, else 1."
    ),
    "hidden_keep": Setting("0.5", v.keep, "Every hidden layer's keep."),
    "noise": Setting(
        "bernoulli",
        v.one_of(("bernoulli", "fixed_count", "gaussian")),
        "bernoulli, fixed_count or gaussian.",
    ),
    "mask_per": Setting("example", v.one_of(PER), "What gets its own mask: example or batch."),
    "scaling": Setting(
        "test",
        v.one_of(SCALINGS),
        "test scales by keep in evaluation; train scales by 1/keep in training.",
    ),
    "update": Setting(
        "standard",
        v.one_of(("standard", "masked")),
        "standard, or masked to hold dropped units' weights and velocities still.",
    ),
    "learning_rate": Setting("0.1", v.non_negative, "The rate, for the batch's mean loss."),
    "schedule": Setting(
        "constant",
        v.one_of(("constant", "cosine", "linear")),
        "constant, or a cosine or linear fall of the rate to 0 over the run.",
    ),
    "momentum": Setting("0.9", v.below_one, "The share of the velocity that survives a step."),
    "momentum_form": Setting(
        "classical",
        v.one_of(("classical", "nesterov", "damped")),
        "classical, nesterov, or damped, which multiplies the rate by 1 - momentum.",
    ),
    "weight_decay": Setting("0", v.non_negative, "Added, times the kernel, to its gradient."),
    "max_norm": Setting(
        "none",
        v.or_word(v.one_or_per_layer(v.positive)),
        "The longest that a unit's incoming weights may be: one limit, or one a layer.",
    ),
    "batch_size": Setting("100", v.or_word(v.count, "full", "full"), "Examples a step, or full."),
    "epochs": Setting("20", v.count, "Passes over the training set."),
    "min_steps": Setting(
        "none",
        v.or_word(v.count),
        "Add epochs until a run has this many updates, so that small training sets get theirs.",
    ),
    "train_size": Setting(
        "none", v.or_word(v.count), "Train on this many examples only, the same for every seed."
    ),
}
