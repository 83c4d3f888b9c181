"""Plots of codes. Those with more than two dimensions are shown by their principal components."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.decomposition import PCA
from torch import Tensor

from groupdis.evaluation.dependence import Sketch

_COLORS = colormaps["tab10"]
_MOST_COLUMNS, _MOST_POINTS = 30, 1_500


def _plane(points: np.ndarray) -> np.ndarray:
    if min(points.shape) > 2 and np.ptp(points, axis=0).any():
        return PCA(2, random_state=0).fit_transform(points)
    return np.pad(points, [(0, 0), (0, 1)])[:, :2]


def _panels(
    panels: dict[str, Tensor],
    labels: Tensor,
    columns: int,
    draw: Callable[[Axes, np.ndarray], None],
) -> Figure:
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(2.6 * columns, 5), max(2.6 * rows, 4) + 0.4), layout="constrained")
    for position, (title, codes) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, position, xticks=[], yticks=[])
        axes.set_title(title, fontsize=9)
        draw(axes, codes.cpu().numpy())
    classes = labels.unique().tolist()
    marks = [
        Line2D([], [], color=_COLORS(label % 10), marker="o", linestyle="") for label in classes
    ]
    figure.legend(
        marks,
        classes,
        loc="outside lower center",
        ncols=10,
        frameon=False,
        columnspacing=0.5,
        handletextpad=0,
    )
    return figure


def embeddings(panels: dict[str, Tensor], labels: Tensor, columns: int = 4) -> Figure:
    """Scatter each panel's codes (N, D), coloured by class."""

    def draw(axes: Axes, codes: np.ndarray) -> None:
        x, y = _plane(codes).T
        axes.scatter(x, y, c=_COLORS(labels.numpy() % 10), s=2, linewidths=0)

    return _panels(panels, labels, columns, draw)


def orbit_paths(panels: dict[str, Tensor], labels: Tensor, columns: int = 4) -> Figure:
    """Draw each panel's closed paths (N, steps, D), with a dot where each starts."""

    def draw(axes: Axes, paths: np.ndarray) -> None:
        flat = _plane(paths.reshape(-1, paths.shape[2])).reshape(len(paths), -1, 2)
        for path, label in zip(flat, labels.tolist(), strict=True):
            closed = np.vstack([path, path[:1]])
            axes.plot(*closed.T, color=_COLORS(label % 10), linewidth=1, marker="o", markevery=[0])

    return _panels(panels, labels, columns, draw)


def curves(panels: dict[str, dict[str, tuple[Sequence[float], Sequence[float]]]]) -> Figure:
    """Draw each panel's named curves of (steps, values)."""
    columns = min(4, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(2.8 * columns, 2.1 * rows))
    for position, (title, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_title(title, fontsize=9)
        axes.tick_params(labelsize=7)
        axes.locator_params(nbins=4)
        for name, (steps, values) in lines.items():
            axes.plot(steps, values, label=name, linewidth=1, marker="." if len(steps) < 9 else "")
        if len(lines) > 1:
            axes.legend(fontsize=7, frameon=False)
    figure.subplots_adjust(0.06, 0.14 / rows, 0.98, 1 - 0.14 / rows, 0.28, 0.4)
    return figure


def colored_planes(codes: dict[str, Tensor], values: Tensor) -> Figure:
    """Scatter each code, coloured by classes (N,) or by the first of some numbers (N, K)."""
    if values.is_floating_point():
        colors = colormaps["viridis"](values[:, 0].argsort().argsort().numpy() / len(values))
    else:
        colors = _COLORS(values.unique(return_inverse=True)[1].numpy() % 10)
    figure = Figure(figsize=(3.6 * len(codes), 3.6))
    for position, (title, points) in enumerate(codes.items(), start=1):
        axes = figure.add_subplot(1, len(codes), position, xticks=[], yticks=[])
        axes.set_title(title, fontsize=9)
        size = min(20, max(3, 4000 / len(points)))
        x, y = _plane(points.cpu().numpy()).T
        axes.scatter(x, y, c=colors, s=size, linewidths=0)
    figure.subplots_adjust(0.02, 0.02, 0.98, 0.92, 0.05)
    return figure


def leak(sketch: Sketch, across: str, upward: str) -> Figure:
    """Scatter a score against its target. Without a leak, every part of the plot looks alike."""
    target, score, groups = (values.numpy() for values in sketch[:3])
    numeric = sketch.target.is_floating_point()
    # A pattern that differs by group would be lost among too many groups.
    kinds, most = (
        (groups, 6 if sketch.apart else len(groups)) if numeric else (target, _MOST_COLUMNS)
    )
    _, numbers, sizes = np.unique(kinds, return_inverse=True, return_counts=True)
    largest = np.sort(np.argsort(-sizes, kind="stable")[:most])
    random = np.random.default_rng(0)
    rows = random.permutation(np.isin(numbers, largest).nonzero()[0])
    columns, shown = np.searchsorted(largest, numbers[rows]), rows[:_MOST_POINTS]

    figure = Figure(figsize=(4.6, 2.9))
    axes = figure.add_axes((0.07, 0.16, 0.91, 0.81), yticks=[])
    axes.set_xlabel(across, fontsize=9)
    axes.set_ylabel(upward, fontsize=9)
    axes.tick_params(labelsize=8)
    places = target[shown]
    if not numeric:
        places = columns[: len(shown)] + random.uniform(-0.3, 0.3, len(shown))
        means, middles = np.bincount(columns, score[rows]) / sizes[largest], np.arange(len(largest))
        axes.hlines(means, middles - 0.45, middles + 0.45, colors="black", linewidth=1.5, zorder=3)
        axes.set_xticks([])
    size = min(20, max(4, 4000 / len(shown)))
    axes.scatter(places, score[shown], c=_COLORS(columns[: len(shown)] % 10), s=size, linewidths=0)
    return figure
