"""PyTorch: a plain loop with fused SGD, and a `torch.func.vmap` ensemble.

It runs in an environment of its own, since its CUDA libraries would overwrite JAX's. The arguments
are `KIND DEVICE WORK DATA.npz`, and each line on standard input names a part of the `Contender`.
"""

import json
import sys
from typing import Any

import numpy as np
import torch
from torch import func, nn

from experiments.benchmarks.work import BATCH, MOMENTUM, Contender, Work

KIND, DEVICE, WORK, DATA = sys.argv[1:]
torch.set_flush_denormal(True)


def _net(work: Work) -> Any:
    layers = []
    for shape, drop in zip(work.layers, work.drop_rates, strict=True):
        layers += [nn.Dropout(drop)] * bool(drop) + [nn.Linear(*shape), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1]).to(DEVICE)


def _tensors(split: str) -> tuple[Any, Any]:
    with np.load(DATA) as file:
        x, labels = (torch.tensor(file[f"{part}_{split}"], device=DEVICE) for part in "xy")
    return x, labels.long()


def _batches(work: Work, examples: int) -> Any:
    return torch.randperm(examples, device=DEVICE).view(-1, BATCH)[: work.steps]


def _wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def loop(work: Work) -> Contender:
    x, labels = _tensors("train")
    nets = [_net(work) for _ in range(work.runs)]
    rules = [
        torch.optim.SGD(net.parameters(), rate, MOMENTUM, fused=True)
        for net, rate in zip(nets, work.rates * work.seeds, strict=True)
    ]

    def turn() -> None:
        for net, rule in zip(nets, rules, strict=True):
            for rows in _batches(work, len(x)):
                rule.zero_grad(set_to_none=True)
                nn.functional.cross_entropy(net(x.index_select(0, rows)), labels[rows]).backward()
                rule.step()
        _wait()

    def error() -> float:
        x, labels = _tensors("validation")
        with torch.no_grad():
            return max(float((net.eval()(x).argmax(1) != labels).float().mean()) for net in nets)

    return Contender(turn, error)


def ensemble(work: Work) -> Contender:
    """Seeds outside and rates inside, sharing batches and masks as jaxdrop's chunks do."""
    x, labels = _tensors("train")
    template = _net(work).to("meta")
    stacked, _ = func.stack_module_state([_net(work) for _ in range(work.runs)])
    params = {
        name: w.detach().unflatten(0, (work.seeds, -1)).requires_grad_()
        for name, w in stacked.items()
    }
    # Without weight decay, scaling a run's loss is scaling its rate, so one fused rule serves all.
    rates = torch.tensor(work.rates, device=DEVICE)
    rule = torch.optim.SGD(params.values(), 1.0, MOMENTUM, fused=True)
    row = func.vmap(lambda p, x: func.functional_call(template, p, x), (0, None), randomness="same")
    forward = func.vmap(row, randomness="different")

    def turn() -> None:
        orders = torch.stack([_batches(work, len(x)) for _ in range(work.seeds)], dim=1)
        for rows in orders:
            rule.zero_grad(set_to_none=True)
            logits = forward(params, x.index_select(0, rows.flatten()).unflatten(0, rows.shape))
            targets = labels[rows][:, None].expand(logits.shape[:-1])
            losses = nn.functional.cross_entropy(
                logits.flatten(0, 2), targets.flatten(), reduction="none"
            )
            (losses.view_as(targets).mean(2) * rates).sum().backward()
            rule.step()
        _wait()

    def error() -> float:
        x, labels = _tensors("validation")
        template.eval()
        with torch.no_grad():
            seeds = ({name: w[seed] for name, w in params.items()} for seed in range(work.seeds))
            return max(float((row(p, x).argmax(2) != labels).float().mean(1).max()) for p in seeds)

    return Contender(turn, error)


contender = {"loop": loop, "vmap": ensemble}[KIND](Work(**json.loads(WORK)))
# The big net's steps are about 1.6 times as fast after a first evaluation, as any real run has.
contender.error()
for line in sys.stdin:
    print(getattr(contender, line.strip())() or 0, flush=True)
