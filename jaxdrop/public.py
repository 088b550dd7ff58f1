"""Where each name in `jaxdrop.__all__` comes from."""

from jaxdrop.analysis.report import report
from jaxdrop.analysis.statistics import Estimate, compare, summarize
from jaxdrop.data.dataset import Dataset
from jaxdrop.data.sources import load_dataset
from jaxdrop.errors import InputError, JaxdropWarning
from jaxdrop.masked import freeze_dropped
from jaxdrop.matched import matched_momentum
from jaxdrop.metrics import Metric, auc, calibration
from jaxdrop.models.flax_adapter import from_flax
from jaxdrop.models.linear import logistic, softmax
from jaxdrop.models.markers import Mask
from jaxdrop.models.mlp import mlp
from jaxdrop.models.model import Model, Site
from jaxdrop.noise import Noise, bernoulli, dropconnect, fixed_count, gaussian, windowed
from jaxdrop.objectives import adversarial, label_smoothing, virtual_adversarial
from jaxdrop.results.results import Results, load_results
from jaxdrop.sweeps.points import grid
from jaxdrop.sweeps.sweep import sweep
from jaxdrop.trained.classifier import load_classifier
from jaxdrop.trained.ensemble import load_ensemble
from jaxdrop.training.evaluation import evaluate, predict
from jaxdrop.training.loop import train
from jaxdrop.training.state import TrainState
from jaxdrop.training.step import Recipe, dense_step, init_state, train_step
from jaxdrop.training.submatrix import submatrix_step
from jaxdrop.transforms import mixup, shift
from jaxdrop.updates import adamw, exponential_decay, max_norm, momentum, momentum_ramp
