"""Probes: how well a factor can be read from a code.

Each fits on training codes, standardised by dimension, and scores on test codes. Integer targets
are classes and give balanced accuracy, in which every class counts alike, as it does in the fit.
Float targets (N, K) give R^2, averaged over the columns that vary.
They run on the device of the codes. Each step of a fit is a replay: on a GPU, of a graph.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from groupdis.nn import MLP, Network
from groupdis.nn.graph import graphed
from groupdis.nn.optimizer import descend

_MOST_DISTANCES = 1 << 22  # that are held at once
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
    """The codes stay on their device, and the targets go to the CPU."""
    spread, mean = torch.std_mean(train.codes.double(), dim=0, correction=0)
    spread = spread.where(spread > 0, 1)
    first, second = (
        Labelled(((part.codes.to(mean.device) - mean) / spread).float(), part.targets.cpu())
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


@torch.no_grad()
def linear_probe(train: Labelled, test: Labelled) -> float:
    """Ridge regression, or logistic regression for classes. Each has a penalty of weight 1."""
    (codes, targets), test = _standardised(train, test)
    if not targets.is_floating_point():
        classes, numbers = targets.unique(return_inverse=True)
        weight, bias = _logistic_regression(codes, numbers)
        return score(test.targets, classes[torch.addmm(bias, test.codes, weight).argmax(1).cpu()])
    codes, targets = codes.double(), targets.to(codes.device, torch.float64)
    moments = codes.T @ codes
    moments.diagonal().add_(1)
    weight = torch.linalg.solve(moments, codes.T @ (targets - targets.mean(0)))
    return score(test.targets, (test.codes.double() @ weight + targets.mean(0)).cpu())


def _logistic_regression(codes: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias. SciPy's L-BFGS steers, and the device does the sums."""
    count, dims = codes.shape
    shares = (_class_weights(numbers) / count).to(codes)
    inputs, numbers = F.pad(codes, (0, 1), value=1).T.contiguous(), numbers.to(codes.device)
    fitted = codes.new_zeros(int(numbers.max()) + 1, dims + 1)
    weighted = (inputs * shares).T.contiguous()
    wanted = torch.zeros_like(fitted).index_put_((numbers,), weighted, accumulate=True)
    results = codes.new_empty(1 + fitted.numel(), dtype=torch.float64)

    def loss_and_gradient() -> None:
        logs, decay = (fitted @ inputs).log_softmax(0), F.pad(fitted[:, :dims], (0, 1)) / count
        terms = logs.gather(0, numbers[None]) * shares
        results[0] = (decay * fitted).sum() / 2 - terms.sum(dtype=torch.float64)
        # The floor keeps subnormal numbers, which are slow, out of the product.
        results[1:] = (logs.clamp_(min=-30).exp_() @ weighted - wanted + decay).flatten()

    repeated = graphed(loss_and_gradient, codes.device)

    def at(point: np.ndarray) -> tuple[float, np.ndarray]:
        fitted.copy_(torch.from_numpy(point).view_as(fitted))
        repeated()
        found = results.cpu().numpy().copy()
        return found[0], found[1:]

    options = {"maxiter": 300, "gtol": 1e-4, "ftol": 0}
    with threadpool_limits(1, "blas"):  # or SciPy's threads would spin while torch's work
        best = minimize(at, np.zeros(fitted.numel()), jac=True, method="L-BFGS-B", options=options)
    fitted.copy_(torch.from_numpy(best.x).view_as(fitted))
    return fitted[:, :dims].T, fitted[:, dims]


def _nearest(asked: Tensor, codes: Tensor, count: int) -> Tensor:
    runs, lengths = asked.split(max(1, _MOST_DISTANCES // len(codes))), codes.square().sum(1)
    room = codes.new_empty(len(runs[0]), len(codes))
    distances = (torch.addmm(lengths, run, codes.T, alpha=-2, out=room[: len(run)]) for run in runs)
    return torch.cat([run.topk(count, largest=False).indices for run in distances])


@torch.no_grad()
def neighbour_probe(train: Labelled, test: Labelled) -> float:
    """Up to 25 neighbours vote; fewer where each class has few members."""
    (codes, targets), test = _standardised(train, test)
    regress = targets.is_floating_point()
    members = len(codes) // (20 if regress else 2 * len(targets.unique()))
    nearest = _nearest(test.codes, codes, min(25, max(1, members))).cpu()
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
    wanted = targets.to(device)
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
                best, predicted = found, answers(network(test.codes))
            misses = misses + 1 if error(out, held_out) > constant else 0
            finished = bool(worst < _NOTHING_LEFT * constant)
            worst.zero_()
            if finished or (misses >= _PATIENCE and step >= _LEAST_STEPS):
                break
    return score(test.targets, predicted * spread + mean if regress else classes[predicted])


PROBES = {"linear": linear_probe, "mlp": mlp_probe, "neighbours": neighbour_probe}
