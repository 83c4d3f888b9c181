"""Plots of codes. Those with more than two dimensions are shown by their principal components."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.decomposition import PCA
from torch import Tensor

_COLORS = colormaps["tab10"]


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
