"""Probes: how well a factor can be read from a code.

Each fits on training codes, standardised by dimension, and scores on test codes. Integer targets
are classes and give accuracy; float targets (N, K) give R^2, averaged over K.
"""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from torch import Tensor

from groupdis.nn import MLP, Network


class Labelled(NamedTuple):
    codes: Tensor
    targets: Tensor


def _standardised(train: Labelled, test: Labelled) -> tuple[Labelled, Labelled]:
    spread, mean = torch.std_mean(train.codes.double(), dim=0)
    spread = spread.where(spread > 0, 1)
    first, second = (
        Labelled(((part.codes - mean) / spread).float().cpu(), part.targets.cpu())
        for part in (train, test)
    )
    return first, second


def _score(targets: Tensor, predicted: Tensor) -> float:
    if targets.is_floating_point():
        return float(r2_score(targets, predicted))
    return (predicted == targets).double().mean().item()


def chance(test: Labelled) -> float:
    """Return the score of the best constant answer."""
    if test.targets.is_floating_point():
        return 0.0
    return test.targets.unique(return_counts=True)[1].max().item() / len(test.targets)


def linear_probe(train: Labelled, test: Labelled) -> float:
    train, test = _standardised(train, test)
    probe = Ridge() if train.targets.is_floating_point() else LogisticRegression(max_iter=2000)
    return float(
        probe.fit(train.codes.numpy(), train.targets.numpy()).score(*map(Tensor.numpy, test))
    )


def neighbour_probe(train: Labelled, test: Labelled, neighbours: int = 25) -> float:
    train, test = _standardised(train, test)
    kind = KNeighborsRegressor if train.targets.is_floating_point() else KNeighborsClassifier
    probe = kind(min(neighbours, len(train.codes)), algorithm="brute")
    return float(
        probe.fit(train.codes.numpy(), train.targets.numpy()).score(*map(Tensor.numpy, test))
    )


def mlp_probe(train: Labelled, test: Labelled) -> float:
    """Two hidden layers of 256, stopped early on a tenth of the training codes."""
    (codes, targets), test = _standardised(train, test)
    regress = targets.is_floating_point()
    if regress:
        spread, mean = torch.std_mean(targets.float(), dim=0)
        targets = (targets.float() - mean) / spread.where(spread > 0, 1)
    else:
        classes, targets = targets.unique(return_inverse=True)

    def predict(network: MLP, rows: Tensor) -> Tensor:
        with torch.no_grad():
            return network(rows) if regress else network(rows).argmax(1)

    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        held_out, fitted = torch.randperm(len(codes)).tensor_split([max(2, len(codes) // 10)])
        outputs = targets.shape[1] if regress else len(classes)
        network = MLP(codes.shape[1], outputs, Network(hidden=(256, 256)))
        optimizer = torch.optim.Adam(network.parameters(), 2e-3, fused=True)
        loss = F.mse_loss if regress else F.cross_entropy
        best, best_score, stale = network, -torch.inf, 0
        # Validation comes every 100 steps. Each miss lowers the rate, and 8 in a row end the fit.
        while stale < 8:
            for rows in fitted[torch.randint(len(fitted), (100, 256))]:
                optimizer.zero_grad()
                loss(network(codes[rows]), targets[rows]).backward()
                optimizer.step()
            score = _score(targets[held_out], predict(network, codes[held_out]))
            if score > best_score + 1e-4:
                best, best_score, stale = copy.deepcopy(network), score, 0
            else:
                stale += 1
                optimizer.param_groups[0]["lr"] *= 0.85
    predicted = predict(best, test.codes)
    return _score(test.targets, predicted * spread + mean if regress else classes[predicted])


def strongest_probe(train: Labelled, test: Labelled) -> float:
    """Return the best score of the three probes: a leak counts if any of them finds it."""
    return max(probe(train, test) for probe in (mlp_probe, linear_probe, neighbour_probe))
