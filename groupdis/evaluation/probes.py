"""Probes: how well a factor can be read from a code.

Each fits on training codes, standardised by dimension, and scores on test codes. Integer targets
are classes and give balanced accuracy, in which every class counts alike, as it does in the fit.
Float targets (N, K) give R^2, averaged over the columns that vary.
The MLP is trained on the device of its codes. The other two are scikit-learn's, on the CPU.
"""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from groupdis.nn import MLP, Network
from groupdis.nn.optimizer import descend

_BATCHES = 6  # into which a small set of codes is cut; larger batches of it teach no more
_CHECKS = 20  # of the MLP on its validation codes
# After this many steps, an MLP that has been worse than a constant at so many checks in a row is
# learning noise by heart.
_LEAST_STEPS, _PATIENCE = 300, 4
_NOTHING_LEFT = 3e-3  # of a constant's error: an MLP that fits its codes so well learns no more


class Labelled(NamedTuple):
    codes: Tensor
    targets: Tensor


def _standardised(train: Labelled, test: Labelled) -> tuple[Labelled, Labelled]:
    spread, mean = torch.std_mean(train.codes.cpu().double(), dim=0, correction=0)
    spread = spread.where(spread > 0, 1)
    first, second = (
        Labelled(((part.codes.cpu() - mean) / spread).float(), part.targets.cpu())
        for part in (train, test)
    )
    return first, second


def _class_weights(classes: Tensor) -> Tensor:
    """Return for each row a weight of mean 1, by which all classes weigh the same."""
    _, numbers, counts = classes.unique(return_inverse=True, return_counts=True)
    return (len(classes) / len(counts) / counts.double())[numbers]


def score(targets: Tensor, predicted: Tensor) -> float:
    """Return R^2 for numbers, and balanced accuracy for classes."""
    if not targets.is_floating_point():
        return (_class_weights(targets) * (predicted == targets)).mean().item()
    variances = targets.double().var(0, correction=0)
    unexplained = (predicted.double() - targets).square().mean(0) / variances
    return (1 - unexplained[variances > 0].mean()).nan_to_num().item()


def chance(targets: Tensor) -> float:
    """Return the score of the best constant answer."""
    return 0.0 if targets.is_floating_point() else 1 / len(targets.unique())


def linear_probe(train: Labelled, test: Labelled) -> float:
    train, test = _standardised(train, test)
    regress = train.targets.is_floating_point()
    probe = Ridge() if regress else LogisticRegression(max_iter=300, class_weight="balanced")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        probe.fit(train.codes.numpy(), train.targets.numpy())
    return score(
        test.targets, torch.tensor(probe.predict(test.codes.numpy())).view_as(test.targets)
    )


def neighbour_probe(train: Labelled, test: Labelled) -> float:
    """Up to 25 neighbours vote; fewer where each class has few members."""
    (codes, targets), test = _standardised(train, test)
    regress = targets.is_floating_point()
    members = len(codes) // (20 if regress else 2 * len(targets.unique()))
    search = NearestNeighbors(n_neighbors=min(25, max(1, members)), algorithm="brute")
    found = search.fit(codes.numpy()).kneighbors(test.codes.numpy(), return_distance=False)
    nearest = torch.from_numpy(found)
    if regress:
        return score(test.targets, targets[nearest].mean(1))
    classes, numbers = targets.unique(return_inverse=True)
    votes = torch.zeros(len(nearest), len(classes), dtype=torch.float64)
    votes.scatter_add_(1, numbers[nearest], _class_weights(targets)[nearest])
    return score(test.targets, classes[votes.argmax(1)])


def mlp_probe(train: Labelled, test: Labelled) -> float:
    """Two hidden layers of 256, stopped early on a tenth of the training codes."""
    device = train.codes.device
    (codes, targets), test = _standardised(train, test)
    regress = targets.is_floating_point()
    if regress:
        spread, mean = torch.std_mean(targets.float(), dim=0, correction=0)
        targets = (targets.float() - mean) / spread.where(spread > 0, 1)
        outputs, weights = targets.shape[1], None
    else:
        classes, targets, counts = targets.unique(return_inverse=True, return_counts=True)
        outputs, weights = len(classes), (1 / counts).to(device)
    codes, wanted, tested = codes.to(device), targets.to(device), test.codes.to(device)
    worst = codes.new_zeros(())  # of the losses since the last check

    def error(out: Tensor, rows: Tensor) -> Tensor:
        if regress:
            return F.mse_loss(out.float(), wanted[rows])
        return F.cross_entropy(out.float(), wanted[rows], weights)

    def answers(out: Tensor) -> Tensor:
        return (out.float() if regress else out.argmax(1)).cpu()

    def loss(rows: Tensor) -> Tensor:
        value = error(network(codes[rows]), rows)
        worst.clamp_(min=value.detach())
        return value

    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        held_out, fitted = torch.randperm(len(codes)).tensor_split([max(2, len(codes) // 10)])
        network = MLP(codes.shape[1], outputs, Network(hidden=(256, 256))).to(device)
        steps, best, misses = min(3000, 300 + len(codes) // 10), -torch.inf, 0
        size = min(256, max(96, len(fitted) // _BATCHES), len(fitted))
        plan = [fitted[torch.randint(len(fitted), (steps, size))]]
        constant = error(codes.new_zeros(len(held_out), outputs), held_out)
        for step in descend(network, loss, steps, 3e-3, 0.01, every=steps // _CHECKS, plan=plan):
            out = network(codes[held_out])
            if (found := score(targets[held_out], answers(out))) >= best:
                best, predicted = found, answers(network(tested))
            misses = misses + 1 if error(out, held_out) > constant else 0
            finished = bool(worst < _NOTHING_LEFT * constant)
            worst.zero_()
            if finished or (misses >= _PATIENCE and step >= _LEAST_STEPS):
                break
    return score(test.targets, predicted * spread + mean if regress else classes[predicted])


PROBES = {"linear": linear_probe, "mlp": mlp_probe, "neighbours": neighbour_probe}
