"""The race's search in PyTorch: `peer_search.py TABLE.csv EPOCHS loop|batched SEED...`.

Each seed trains its trials for both arms, and prints each arm's test error at its best trial.
`TABLE.csv.npz` has the rows of each split.
Nothing is evaluated meanwhile, saved or drawn. It imports nothing of jaxdrop.
"""

import sys

import numpy as np
import torch
from torch.nn import functional

TRIALS, BATCH, MOMENTUM, WIDTHS = 16, 32, 0.9, (8, 64, 64, 2)
Splits = list[tuple[torch.Tensor, torch.Tensor]]


def load(path: str) -> Splits:
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    train, validation, test = (table[rows] for rows in np.load(f"{path}.npz").values())
    mean, sd = train[:, :-1].mean(axis=0), train[:, :-1].std(axis=0)
    return [
        (torch.tensor((rows[:, :-1] - mean) / sd).float(), torch.tensor(rows[:, -1]).long())
        for rows in (train, validation, test)
    ]


def draw(dropout: bool) -> tuple[torch.Tensor, ...]:
    """Each trial's rate, weight decay and three keeps."""
    u = torch.quasirandom.SobolEngine(4, scramble=True).draw(TRIALS)
    keeps = 1 - torch.stack([0.3 * 150 ** -u[:, 2], *[0.6 * 120 ** -u[:, 3]] * 2], dim=1)
    return 10 ** (3.3 * u[:, 0] - 3), 10 ** (4 * u[:, 1] - 5), keeps if dropout else keeps**0


def errors(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (logits.argmax(dim=-1) != labels).float().mean(dim=-1)


def loop(splits: Splits, epochs: int, dropout: bool) -> torch.Tensor:
    """A module and an optimiser for each trial in turn."""
    (x, y), found = splits[0], []
    for rate, decay, keeps in zip(*(part.tolist() for part in draw(dropout)), strict=True):
        layers: list[torch.nn.Module] = []
        for i, keep in enumerate(keeps):
            layers += [torch.nn.ReLU()] if i else []
            layers += [torch.nn.Dropout(1 - keep)] if dropout else []
            layers.append(torch.nn.Linear(*WIDTHS[i : i + 2]))
        net = torch.nn.Sequential(*layers)
        rule = torch.optim.SGD(net.parameters(), rate, MOMENTUM, weight_decay=decay, fused=True)
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(BATCH):
                rule.zero_grad()
                functional.cross_entropy(net(x[rows]), y[rows]).backward()
                rule.step()
        with torch.no_grad():
            found.append([errors(net.eval()(x), y) for x, y in splits[1:]])
    return torch.tensor(found).T


def batched(splits: Splits, epochs: int, dropout: bool) -> torch.Tensor:
    """A seed's trials as one batched product a layer. They share batches and random numbers."""
    (x, y), (rate, decay, keeps) = splits[0], draw(dropout)
    rate, decay, keeps = rate[:, None, None], decay[:, None, None], keeps.T[..., None, None]
    shapes = [WIDTHS[i : i + 2] for i in range(3)]
    kernels = [
        (torch.randn(shape) * (2 / shape[0]) ** 0.5).repeat(TRIALS, 1, 1) for shape in shapes
    ]
    biases = [torch.zeros(TRIALS, 1, shape[1]) for shape in shapes]
    weights = [w.requires_grad_() for w in kernels + biases]
    velocities = [torch.zeros_like(w) for w in weights]

    def forward(x: torch.Tensor, train: bool) -> torch.Tensor:
        z = x.expand(TRIALS, *x.shape)
        for i in range(3):
            z = z.relu() if i else z
            if dropout:
                z = z * (torch.rand(z.shape[1:]) < keeps[i] if train else keeps[i])
            z = torch.baddbmm(biases[i], z, kernels[i])
        return z

    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            logits = forward(x[rows], True).flatten(0, 1)
            loss = TRIALS * functional.cross_entropy(logits, y[rows].repeat(TRIALS))
            grads = torch.autograd.grad(loss, weights)
            with torch.no_grad():
                for i, (w, v, g) in enumerate(zip(weights, velocities, grads, strict=True)):
                    v.mul_(MOMENTUM).addcmul_(rate, g.addcmul_(decay, w) if i < 3 else g, value=-1)
                    w.add_(v)
    with torch.no_grad():
        return torch.stack([errors(forward(x, False), y) for x, y in splits[1:]])


def main(path: str, epochs: str, way: str, *seeds: str) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    splits = load(path)
    for seed in seeds:
        for dropout in (False, True):
            torch.manual_seed(int(seed))
            validation, test = {"loop": loop, "batched": batched}[way](splits, int(epochs), dropout)
            print(float(test[validation.argmin()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
