"""Where each name in `jaxdrop.__all__` comes from."""

from jaxdrop.analysis.pooling import pool
from jaxdrop.analysis.report import report
from jaxdrop.analysis.results import Results, load_results
from jaxdrop.analysis.statistics import Estimate, compare, summarize
from jaxdrop.cli.judge import judge
from jaxdrop.core.hidden import hidden_kernels
from jaxdrop.core.masked import freeze_dropped
from jaxdrop.core.matched import matched_momentum
from jaxdrop.core.metrics import Metric, auc, brier, calibration
from jaxdrop.core.mlp import logistic, mlp, softmax
from jaxdrop.core.model import Model, Site
from jaxdrop.core.noise import Noise, bernoulli, dropconnect, fixed_count, gaussian, windowed
from jaxdrop.core.objectives import adversarial, label_smoothing, virtual_adversarial
from jaxdrop.core.transforms import mixup, shift
from jaxdrop.core.updates import adamw, exponential_decay, max_norm, momentum, momentum_ramp
from jaxdrop.data.dataset import Dataset
from jaxdrop.data.sources import load_dataset
from jaxdrop.errors import InputError, JaxdropWarning, NoMeaning
from jaxdrop.flax.adapter import from_flax
from jaxdrop.flax.markers import Mask
from jaxdrop.inference.ensemble import load_classifier, load_ensemble
from jaxdrop.store.ranges import between
from jaxdrop.sweeps.asked import grid
from jaxdrop.sweeps.sweep import sweep
from jaxdrop.training.evaluation import evaluate, predict
from jaxdrop.training.fast_paths import submatrix_step
from jaxdrop.training.loop import train
from jaxdrop.training.probes import dead_units, grad_norm, sharpness, weight_norm
from jaxdrop.training.step import Recipe, TrainState, dense_step, init_state, train_step
