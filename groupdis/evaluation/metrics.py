"""Measures of codes that need no probe: retrieval, variance, the prior, MIG and DCI."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import entropy
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import mutual_info_score
from torch import Tensor

from groupdis import ops
from groupdis.data.factors import is_known
from groupdis.evaluation.features import varying
from groupdis.evaluation.probes import chance, score

_BINS = 20


def retrieval(codes: Tensor, groups: Tensor) -> tuple[float, float]:
    """Rank all other images by distance from each image that has a fellow.

    Return how often the nearest is a fellow, and the mean average precision.
    """
    order = torch.randperm(len(codes), generator=torch.Generator().manual_seed(0))  # breaks ties
    codes, groups = (codes - codes.mean(0))[order].float(), groups[order]
    distances = torch.cdist(codes, codes).fill_diagonal_(math.inf)
    ranking = torch.from_numpy(distances.numpy().argsort(1)[:, :-1])
    hits = groups[ranking] == groups[:, None]
    hits = hits[hits.any(1)].float()
    precision = hits.cumsum(1) / torch.arange(1, len(codes))
    return hits[:, 0].mean().item(), ((precision * hits).sum(1) / hits.sum(1)).mean().item()


def within_group_share(codes: Tensor, groups: Tensor) -> float:
    """Return variance within groups over the total: 0 if members agree, 1 if groups are alike."""
    codes = codes.double()
    within = torch.linalg.vector_norm(ops.group_mean(codes, groups).sub_(codes)).square()
    return (within / (len(codes) - len(groups.unique())) / codes.var(0).sum()).item()


def prior_distance(codes: Tensor, samples: Tensor) -> float:
    """Return the sliced 2-Wasserstein distance to as many samples, over the dimensions in use.

    A shift of every dimension by s scores s.
    """
    used = varying(codes) if varying(codes).any() else torch.ones(codes.shape[1], dtype=torch.bool)
    directions = torch.randn(int(used.sum()), 256, generator=torch.Generator().manual_seed(0))
    ours, priors = (
        (points[:, used].float() @ (directions / directions.norm(dim=0))).sort(0).values
        for points in (codes, samples)
    )
    return (ours - priors).square().mean().sqrt().item()


def _columns(factors: Sequence[Tensor]) -> list[Tensor]:
    """Each column of a factor of numbers counts as a factor. One that never varies is left out."""
    columns = [c for f in factors for c in (f.split(1, 1) if f.is_floating_point() else [f])]
    return [column for column in columns if len(column[is_known(column)].unique()) > 1]


def _binned(values: Tensor) -> np.ndarray:
    array = values.flatten().numpy()
    distinct, numbers = np.unique(array, return_inverse=True)
    if not values.is_floating_point() or len(distinct) <= max(_BINS, len(array) ** 0.5):
        return numbers
    return np.digitize(array, np.quantile(array, np.arange(1, _BINS) / _BINS))


def mig(codes: Tensor, factors: Sequence[Tensor]) -> float:
    """Return the mutual information gap (Chen et al. 2018), with 20 bins of equal counts."""
    dimensions, gaps = [_binned(column) for column in codes.T], []
    for factor in _columns(factors):
        known = is_known(factor).numpy()
        bins = _binned(factor[known])
        *_, second, first = sorted([0, *(mutual_info_score(bins, d[known]) for d in dimensions)])
        gaps.append((first - second) / (entropy(np.bincount(bins)) or 1))
    return float(np.mean(gaps))


def dci(codes: Tensor, factors: Sequence[Tensor]) -> dict[str, float]:
    """Return DCI (Eastwood and Williams 2018) from random forests, each part in [0, 1].

    Informativeness is the share of the way from chance to a perfect score, on a held-out quarter.
    Disentanglement needs two factors, and completeness two dimensions that vary.
    """
    codes = codes[:, varying(codes)] if varying(codes).any() else codes[:, :1]
    held = torch.randperm(len(codes), generator=torch.Generator().manual_seed(0)) % 4 == 0
    importances, gains = [], []
    for factor in _columns(factors):
        fit, test = is_known(factor) & ~held, is_known(factor) & held
        if min(fit.sum(), test.sum()) < 2:
            continue
        kind = RandomForestRegressor if factor.is_floating_point() else RandomForestClassifier
        forest = kind(5, max_leaf_nodes=128, max_features=None, random_state=0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            forest.fit(codes[fit].numpy(), factor[fit].flatten().numpy())
        predicted = torch.tensor(forest.predict(codes[test].numpy())).view_as(factor[test])
        floor = chance(factor[test])
        gains.append(max(0, score(factor[test], predicted) - floor) / max(1 - floor, 1e-9))
        importances.append(forest.feature_importances_ + 1e-12)
    if not gains:
        return {}
    matrix, found = np.stack(importances), {"dci_informativeness": float(np.mean(gains))}
    for name, axis in [("dci_disentanglement", 0), ("dci_completeness", 1)]:
        if (count := matrix.shape[axis]) > 1:
            focus = 1 - entropy(matrix, base=count, axis=axis)
            found[name] = float(np.average(focus, weights=matrix.sum(axis)))
    return found
