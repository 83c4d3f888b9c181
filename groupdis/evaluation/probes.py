"""Probes: how well a factor can be read from a code.

Each fits on training codes, standardised by dimension, and scores on test codes. Integer targets
are classes and give accuracy; float targets (N, K) give R^2, averaged over K.
"""

import warnings
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from torch import Tensor

from groupdis.nn import MLP, Network
from groupdis.nn.optimizer import descend


class Labelled(NamedTuple):
    codes: Tensor
    targets: Tensor


def _standardised(train: Labelled, test: Labelled) -> tuple[Labelled, Labelled]:
    spread, mean = torch.std_mean(train.codes.double(), dim=0, correction=0)
    spread = spread.where(spread > 0, 1)
    first, second = (
        Labelled(((part.codes - mean) / spread).float().cpu(), part.targets.cpu())
        for part in (train, test)
    )
    return first, second


def score(targets: Tensor, predicted: Tensor) -> float:
    """Return R^2 for numbers, and accuracy for classes."""
    if targets.is_floating_point():
        return float(r2_score(targets, predicted))
    return (predicted == targets).double().mean().item()


def chance(targets: Tensor) -> float:
    """Return the score of the best constant answer."""
    if targets.is_floating_point():
        return 0.0
    return targets.unique(return_counts=True)[1].max().item() / len(targets)


def _fitted_score(probe: Any, train: Labelled, test: Labelled) -> float:
    train, test = _standardised(train, test)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        probe.fit(train.codes.numpy(), train.targets.numpy())
    predicted = torch.tensor(probe.predict(test.codes.numpy()))
    return score(test.targets, predicted.view_as(test.targets))


def linear_probe(train: Labelled, test: Labelled) -> float:
    probe = Ridge() if train.targets.is_floating_point() else LogisticRegression(max_iter=300)
    return _fitted_score(probe, train, test)


def neighbour_probe(train: Labelled, test: Labelled) -> float:
    """Up to 25 neighbours vote; fewer where each class has few members."""
    regress = train.targets.is_floating_point()
    members = len(train.codes) // (20 if regress else 2 * len(train.targets.unique()))
    kind = KNeighborsRegressor if regress else KNeighborsClassifier
    return _fitted_score(kind(min(25, max(1, members)), algorithm="brute"), train, test)


def mlp_probe(train: Labelled, test: Labelled) -> float:
    """Two hidden layers of 256, stopped early on a tenth of the training codes."""
    (codes, targets), test = _standardised(train, test)
    regress = targets.is_floating_point()
    if regress:
        spread, mean = torch.std_mean(targets.float(), dim=0, correction=0)
        targets = (targets.float() - mean) / spread.where(spread > 0, 1)
    else:
        classes, targets = targets.unique(return_inverse=True)
    criterion = F.mse_loss if regress else F.cross_entropy

    def predict(rows: Tensor) -> Tensor:
        return network(rows).float() if regress else network(rows).argmax(1)

    def loss() -> Tensor:
        rows = fitted[torch.randint(len(fitted), (min(256, len(fitted)),))]
        return criterion(network(codes[rows]).float(), targets[rows])

    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        held_out, fitted = torch.randperm(len(codes)).tensor_split([max(2, len(codes) // 10)])
        outputs = targets.shape[1] if regress else len(classes)
        network = MLP(codes.shape[1], outputs, Network(hidden=(256, 256)))
        steps, best = min(3000, 300 + len(codes) // 10), -torch.inf
        for _ in descend(network, loss, steps, 3e-3, 0.01, every=steps // 20):
            if (found := score(targets[held_out], predict(codes[held_out]))) >= best:
                best, predicted = found, predict(test.codes)
    return score(test.targets, predicted * spread + mean if regress else classes[predicted])


PROBES = {"linear": linear_probe, "mlp": mlp_probe, "neighbours": neighbour_probe}
