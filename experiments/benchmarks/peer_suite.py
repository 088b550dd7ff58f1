"""The race's suite in PyTorch: `peer_suite.py WIDTH TABLE.npz...`.

On each table, five folds each try 16 draws of the rate, the decay and the size of an input noise.
It prints the mean test score of the folds' best trials: the Brier score, or the standardised RMSE.
Its folds come prepared, and nothing is evaluated meanwhile, saved or drawn.
"""

import math
import sys

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

FOLDS, TRIALS, BATCH, STEPS, MOMENTUM = 5, 16, 64, 800, 0.9


def draw(is_number: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each fold's trials in turn: their rates, weight decays and noises."""
    u = torch.quasirandom.SobolEngine(3, scramble=True).draw(FOLDS * TRIALS)
    low, high = (0.0005, 0.7) if is_number else (0.001, 2)
    return low * (high / low) ** u[:, 0], 10 ** (4 * u[:, 1] - 5), 10 ** (2 * u[:, 2] - 2)


def loss_of(outputs: Tensor, y: Tensor) -> Tensor:
    """The mean over the examples of all runs."""
    if y.is_floating_point():
        return functional.mse_loss(outputs.flatten(), y.flatten()) / 2
    return functional.cross_entropy(outputs.flatten(0, -2), y.flatten())


def score(outputs: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return ((outputs[..., 0] - y) ** 2).mean(-1).sqrt()
    return ((outputs.softmax(-1) - functional.one_hot(y, outputs.shape[-1])) ** 2).sum(-1).mean(-1)


def schedule(rows: int) -> tuple[int, int]:
    """The epochs, and the steps that they have."""
    each = math.ceil(rows / BATCH)
    return math.ceil(STEPS / each), math.ceil(STEPS / each) * each


def batched(data: dict[str, Tensor], widths: list[int]) -> Tensor:
    """All runs as one batched product a layer. Gives `[validation and test, runs]`.

    A fold's trials share batches and random numbers.
    """
    runs, (epochs, steps) = FOLDS * TRIALS, schedule(data["x_train"].shape[1])
    rate, decay, size = (part[:, None, None] for part in draw(widths[-1] == 1))

    def each_trial(of_folds: Tensor) -> Tensor:
        return of_folds.repeat_interleave(TRIALS, dim=0)

    shapes = [widths[i : i + 2] for i in range(3)]
    kernels = [each_trial(torch.randn(FOLDS, *shape) * (2 / shape[0]) ** 0.5) for shape in shapes]
    biases = [torch.zeros(runs, 1, shape[1]) for shape in shapes]
    weights = [w.requires_grad_() for w in kernels + biases]
    velocities = [torch.zeros_like(w) for w in weights]

    def forward(z: Tensor) -> Tensor:
        for i in range(3):
            z = torch.baddbmm(biases[i], z.relu() if i else z, kernels[i])
        return z

    step = 0
    for _ in range(epochs):
        for rows in torch.randperm(data["x_train"].shape[1]).split(BATCH):
            x, y = data["x_train"][:, rows], each_trial(data["y_train"][:, rows])
            noisy = torch.addcmul(each_trial(x), size, each_trial(torch.randn_like(x)))
            grads = torch.autograd.grad(runs * loss_of(forward(noisy), y), weights)
            now, step = rate * (1 + math.cos(math.pi * step / steps)) / 2, step + 1
            with torch.no_grad():
                for i, (w, v, g) in enumerate(zip(weights, velocities, grads, strict=True)):
                    v.mul_(MOMENTUM).addcmul_(now, g.addcmul_(decay, w) if i < 3 else g, value=-1)
                    w.add_(v)
    with torch.no_grad():
        held_out = [[each_trial(data[f"{p}_{k}"]) for p in "xy"] for k in ("validation", "test")]
        return torch.stack([score(forward(x), y) for x, y in held_out])


def main(width: str, *paths: str) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for path in paths:
        torch.manual_seed(0)
        data = {name: torch.tensor(array) for name, array in np.load(path).items()}
        outputs = 1 if data["y_train"].is_floating_point() else int(data["y_train"].max()) + 1
        widths = [data["x_train"].shape[-1], int(width), int(width), outputs]
        scores = batched(data, widths).nan_to_num(math.inf)
        validation, test = scores.reshape(2, FOLDS, TRIALS)
        print(float(test.gather(1, validation.argmin(1, keepdim=True)).mean()))


if __name__ == "__main__":
    main(*sys.argv[1:])
