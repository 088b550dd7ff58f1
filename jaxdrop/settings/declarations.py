"""Each built-in setting, once. Its flag, default, check and column follow from here."""

import dataclasses

from jaxdrop.choices import ACTIVATIONS, PER, SCALINGS
from jaxdrop.settings import values as v


@dataclasses.dataclass(frozen=True)
class Setting:
    """`default` is a flag's text."""

    default: str
    parse: v.Parser
    help: str


SETTINGS = {
    "model": Setting(
        "mlp",
        v.model,
        "mlp, softmax (or linear), logistic, transformer (the default for tokens), or "
        "FILE.py:NAME: a function from the Dataset to a Flax module or a Model.",
    ),
    "hidden": Setting(
        "1000/1000", v.per_layer(v.count), "The MLP's hidden widths, or the transformer's (64/64)."
    ),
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
        v.one_of(("bernoulli", "fixed_count", "gaussian", "dropconnect")),
        "bernoulli, fixed_count, gaussian, or dropconnect, which drops weights.",
    ),
    "mask_per": Setting("example", v.one_of(PER), "What gets its own mask: example or batch."),
    "scaling": Setting(
        "none",
        v.or_word(v.one_of(SCALINGS)),
        "test scales by keep in evaluation; train scales by 1/keep in training. none is test, but "
        "train for a Flax module.",
    ),
    "update": Setting(
        "standard",
        v.one_of(("standard", "masked", "matched")),
        "standard; masked, to hold dropped units' weights and velocities still; or matched, "
        "which is masked with each layer's momentum set to act as the standard one's.",
    ),
    "learning_rate": Setting(
        "none",
        v.or_word(v.rate),
        "The rate, for the batch's mean loss. none is 0.1 for momentum (0.01 in regression), and "
        "0.001 for adamw.",
    ),
    "schedule": Setting(
        "constant",
        v.one_of(("constant", "cosine", "linear", "exponential")),
        "constant; a cosine or linear fall of the rate to 0; or an exponential one to a hundredth.",
    ),
    "momentum": Setting("0.9", v.momentum, "The share of the velocity that survives a step."),
    "momentum_form": Setting(
        "classical",
        v.one_of(("classical", "nesterov", "damped")),
        "classical, nesterov, or damped, which multiplies the rate by 1 - momentum.",
    ),
    "weight_decay": Setting("0", v.rate, "Added, times the kernel, to its gradient."),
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
    "optimizer": Setting("momentum", v.one_of(("momentum", "adamw")), "momentum or adamw."),
    "final_momentum": Setting(
        "none",
        v.or_word(v.momentum),
        "The end of a linear ramp from --momentum over the first sixth of training.",
    ),
    "noise_window": Setting(
        "0/1",
        v.window,
        "The share of training in which noise is on: 0/0.2 is early dropout.",
    ),
    "batch_norm": Setting("false", v.truth, "BatchNorm in the MLP: true or false."),
    "label_smoothing": Setting(
        "0", v.below_one, "The share of each target that is spread over all classes."
    ),
    "mixup": Setting("0", v.non_negative, "The parameter of mixup's Beta distribution."),
    "shift": Setting("0", v.whole, "The largest random shift of an image, in pixels."),
    "adversarial": Setting(
        "0", v.non_negative, "The length of a step on each input along its gradient."
    ),
    "virtual_adversarial": Setting(
        "0",
        v.non_negative,
        "The length of a step on each input that should leave its prediction as it is.",
    ),
    "trick": Setting(
        "none",
        v.or_word(v.tricks),
        "FILE.py:NAME: a function from the recipe to a changed one. Its keyword arguments become "
        "settings, which are given inside --arm. + stacks several.",
    ),
}
