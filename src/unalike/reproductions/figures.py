"""Draw the plots of a reproduction."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from unalike.arrays import Array
from unalike.reporting import plots
from unalike.reproductions.experiment import Plot

_COLORS = (plots.GREY, plots.BLUE, plots.ORANGE, plots.GREEN, plots.RED, plots.SKY, plots.PINK)
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_TSNE_ROW_COUNT = 600


def compute_tsne_points(codes: Tensor, labels: Array) -> Array:
    """Return the t-SNE embedding of the leading `codes` as (x, y, class). Diverged or constant codes map to zero."""
    vectors = codes[:_MAX_TSNE_ROW_COUNT].flatten(1).double()
    vectors = (vectors - vectors.mean(0)) / vectors.std(0).max()
    points = np.zeros((len(vectors), 2))
    if vectors.isfinite().all():
        tsne = TSNE(perplexity=min(30, len(vectors) / 4), max_iter=500, random_state=0)
        points = tsne.fit_transform(vectors.numpy())
    return np.vstack([points.T, labels[:_MAX_TSNE_ROW_COUNT]])


def _draw_images(axes: Any, images_by_label: Mapping[str, Any]) -> None:
    """Draw one row per label. Each value of `images_by_label` has shape (count, channels, height, width)."""
    image_rows = [np.concatenate(list(images), 2).transpose(1, 2, 0) for images in images_by_label.values()]
    axes.imshow(np.nan_to_num(np.concatenate(image_rows)).clip(0, 1).squeeze(), cmap="gray", vmin=0, vmax=1)
    tick_positions = (np.arange(len(image_rows)) + 0.5) * len(image_rows[0])
    axes.set_yticks(tick_positions, [label.replace("`", "") for label in images_by_label])
    axes.tick_params(length=0, labelbottom=False)


def _draw_series(axes: Any, plot: Plot, series_by_label: Mapping[str, Any]) -> None:
    for index, (label, values) in enumerate(series_by_label.items()):
        style = {"color": _COLORS[index % len(_COLORS)], "label": label.replace("`", "")}
        if plot.chart_type == "lines":
            axes.plot(*values, _LINE_STYLES[index % len(_LINE_STYLES)], marker=".", **style)
        elif plot.chart_type == "scatter":
            axes.scatter(*values, s=14, **style)
        elif plot.chart_type == "histograms":
            bin_edges = np.histogram_bin_edges(np.concatenate(list(series_by_label.values())), 25)
            axes.hist(values, bin_edges, histtype="step", linewidth=1.5, **style)
        else:
            axes.scatter(*values[:2], c=values[2], s=6, cmap="tab10" if values[2].max() < 10 else "turbo")
            axes.set_axis_off()
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label, xscale="log" if plot.use_log_x else "linear")
    if plot.use_log_x:
        x_values = next(iter(series_by_label.values()))[0]
        axes.set_xticks(x_values, map(str, x_values))
        axes.minorticks_off()
    if all(series_by_label):
        axes.legend(fontsize=7, frameon=False)


def draw_plot(plot: Plot) -> Figure:
    """Draw the panels of `plot` in a grid of up to three columns."""
    panel_count = len(plot.panels)
    is_full_width = plot.chart_type == "images" and panel_count <= 2
    column_count = 1 if is_full_width else 2 if panel_count == 4 else min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    width = 5.5 if panel_count == 1 and not is_full_width else 9
    figure, axes_grid = plots.create_figure(width, 2.9 * row_count + 0.3, row_count, column_count)
    figure.suptitle(plot.title)
    for axes, (title, series_by_label) in zip(axes_grid, plot.panels.items(), strict=False):
        axes.set_title(title.replace("`", ""), fontsize=10)
        if plot.chart_type == "images":
            _draw_images(axes, series_by_label)
        else:
            _draw_series(axes, plot, series_by_label)
    for axes in axes_grid[panel_count:]:
        axes.set_axis_off()
    return figure
