"""Where each name in `jaxdrop.__all__` comes from."""

from jaxdrop.analysis.report import report
from jaxdrop.analysis.statistics import Estimate, compare, summarize
from jaxdrop.data.dataset import Dataset
from jaxdrop.data.sources import load_dataset
from jaxdrop.errors import InputError, JaxdropWarning
from jaxdrop.models.flax_adapter import Mask, from_flax
from jaxdrop.models.linear import logistic, softmax
from jaxdrop.models.mlp import mlp
from jaxdrop.models.model import Model, Site
from jaxdrop.noise import Noise, bernoulli, fixed_count, gaussian
from jaxdrop.results.results import Results, load_results
from jaxdrop.sweeps.points import grid
from jaxdrop.sweeps.sweep import sweep
from jaxdrop.trained import load_classifier
from jaxdrop.training.dense import dense_step
from jaxdrop.training.evaluation import evaluate, predict
from jaxdrop.training.loop import train, train_step
from jaxdrop.training.recipe import Recipe, init_state
from jaxdrop.training.state import TrainState
from jaxdrop.training.submatrix import submatrix_step
from jaxdrop.updates import freeze_dropped, max_norm, momentum
