"""Plots of codes. Those with more than two dimensions are shown by their principal components."""

from collections.abc import Callable

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.decomposition import PCA
from torch import Tensor

_COLORS = colormaps["tab10"]


def _plane(points: np.ndarray) -> np.ndarray:
    if points.shape[1] > 2:
        return PCA(2, random_state=0).fit_transform(points)
    return np.pad(points, [(0, 0), (0, 2 - points.shape[1])])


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
