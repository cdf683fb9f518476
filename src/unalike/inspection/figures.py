"""Plot the measurements of inspections."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from unalike import functional
from unalike.diagnostics.redundancy import compute_cluster_order
from unalike.inspection.layers import LayerStatistics
from unalike.labels import IGNORE_INDEX
from unalike.reporting import plots

_LayerMapping = Mapping[str, LayerStatistics]

_MAX_PLOTTED_LAYERS = 12
_MAX_HEATMAP_UNITS = 512
_MAX_POINT_COUNT = 1500
_MAX_BAR_COUNT = 60
_BAR_BACKGROUND_COLOR, _FALLBACK_CLASS_COLOR = "#eeeeee", "#bbbbbb"
_CLASS_COLORS: list[Any] = [colormaps["tab10"](index) for index in range(10)]


def _select_plotted_layers(layers: _LayerMapping) -> _LayerMapping:
    """Return up to `_MAX_PLOTTED_LAYERS` evenly spaced layers that are not constant, including the last one."""
    names = [name for name, layer in layers.items() if len(layer.dead) < len(layer.spectrum)]
    indices = np.unique(np.linspace(0, len(names) - 1, min(len(names), _MAX_PLOTTED_LAYERS)).round().astype(int))
    return {names[index]: layers[names[index]] for index in indices}


def _get_layer_colors(layer_count: int) -> Any:
    return colormaps["viridis"](np.linspace(0, 0.9, layer_count))


def _add_legend(figure: Figure, colors_by_label: Mapping[str, Any]) -> None:
    handles = [Patch(color=color, label=plots.format_label(label, 60)) for label, color in colors_by_label.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=min(5, len(handles)), frameon=False, fontsize=9)


def plot_redundancy(table: pd.DataFrame) -> Figure:
    """Plot each layer's fraction of redundant units, and its `directions` as a fraction of `directions_allowed`."""
    fractions = pd.DataFrame(
        {
            "removable": table.get("removable", 0.0),
            "dead": table["dead_units"] / table["units"],
            "duplicates": table["duplicate_units"] / table["units"],
            "directions": (table["directions"] / table["directions_allowed"]).clip(upper=1),
        },
        table.index,
    ).fillna(0)
    if len(fractions) > _MAX_BAR_COUNT:
        redundancy_scores = (
            fractions["removable"] + fractions["dead"] + fractions["duplicates"] + (1 - fractions["directions"]) / 2
        )
        fractions = fractions[redundancy_scores.rank(method="first", ascending=False) <= _MAX_BAR_COUNT]
    bar_positions = np.arange(len(fractions))
    figure, (unit_axes, rank_axes) = plots.create_figure(10, 1.5 + 0.21 * len(fractions), column_count=2, sharey=True)
    for axes, title in ((unit_axes, "Redundant units"), (rank_axes, "Directions, relative to independent units")):
        axes.barh(bar_positions, 1, color=_BAR_BACKGROUND_COLOR)
        axes.set(xlim=(0, 1), ylim=(len(fractions) - 0.4, -0.6))
        axes.set_title(title, fontsize=11)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    legend = {"prunable by shrink": plots.ORANGE} if "removable" in table else {}
    unit_axes.barh(bar_positions, fractions["removable"], color=plots.ORANGE)
    unit_axes.barh(bar_positions, fractions["dead"], 0.45, color=plots.GREY)
    unit_axes.barh(bar_positions, fractions["duplicates"], 0.45, left=fractions["dead"], color=plots.RED)
    rank_axes.barh(bar_positions, fractions["directions"], color=plots.BLUE)
    short_names = plots.strip_common_prefix(list(fractions.index)).values()
    unit_axes.set_yticks(bar_positions, [plots.format_label(name, 48) for name in short_names], fontsize=8)
    if len(fractions) < len(table):
        figure.suptitle(f"The {len(fractions)} most redundant of {len(table)} layers", fontsize=10)
    legend |= {"dead": plots.GREY, "duplicates": plots.RED, "explain 95% of the variance": plots.BLUE}
    _add_legend(figure, legend)
    return figure


def plot_spectra(layers_by_model: Mapping[str, _LayerMapping]) -> Figure:
    """Plot each layer's singular values, with one panel per model."""
    figure, panels = plots.create_figure(9, 3.8, column_count=len(layers_by_model), sharey=True, sharex=True)
    for axes, (model_name, layers) in zip(panels, layers_by_model.items(), strict=True):
        plotted_layers = _select_plotted_layers(layers)
        short_names = plots.strip_common_prefix(list(plotted_layers)).values()
        colors = _get_layer_colors(len(plotted_layers))
        for color, name, layer in zip(colors, short_names, plotted_layers.values(), strict=True):
            spectrum = (layer.spectrum / layer.spectrum[0]).clip(1e-9)
            axes.loglog(np.arange(1, len(spectrum) + 1), spectrum, color=color, label=plots.format_label(name, 48))
        axes.set(xlabel="Singular value index", title=plots.format_label(model_name), ylim=(1e-5, 1.5))
        if plotted_layers:
            axes.legend(frameon=False, fontsize=8, loc="lower left")
    panels[0].set_ylabel("Singular value, relative to the largest")
    return figure


def plot_similarity_matrices(layers: _LayerMapping, kind: str = "correlation") -> Figure:
    """Plot the absolute correlation or the WLD similarity between the non-constant units, ordered by clustering."""
    # The two logits of a binary head are always perfectly correlated, so their matrix is uninformative.
    layers = {name: layer for name, layer in layers.items() if (layer.role, layer.unit_count) != ("scores", 2)}
    plotted_layers = _select_plotted_layers(layers)
    figure, panels = plots.create_panels(list(plots.strip_common_prefix(list(plotted_layers)).values()))
    for axes, layer in zip(panels, plotted_layers.values(), strict=True):
        unit_indices = np.setdiff1d(np.arange(len(layer.spectrum)), layer.dead)
        unit_indices = unit_indices[:: math.ceil(len(unit_indices) / _MAX_HEATMAP_UNITS)]
        if kind == "correlation":
            matrix = np.abs(layer.compute_correlations(unit_indices))
        else:
            scaled_rows = layer.sample[:, unit_indices] / layer.sample.square().mean().sqrt()
            matrix = functional.rbf_similarity(scaled_rows).numpy()
        order = compute_cluster_order(matrix)
        image = axes.imshow(matrix[np.ix_(order, order)], vmin=0, vmax=1, cmap="Blues")
    if plotted_layers:
        label = "|correlation|" if kind == "correlation" else "WLD similarity"
        figure.colorbar(image, ax=panels, label=label, shrink=0.6)
    return figure


def plot_principal_components(layers: _LayerMapping, class_names: Sequence[str] = ()) -> Figure:
    """Plot the sampled rows along each layer's first two principal components, colored by class."""
    plotted_layers = _select_plotted_layers(layers)
    figure, panels = plots.create_panels(list(plots.strip_common_prefix(list(plotted_layers)).values()))
    label_counts = Counter(
        label for layer in plotted_layers.values() for label in layer.labels.long().tolist() if label != IGNORE_INDEX
    )
    frequent_labels = sorted(label for label, _ in label_counts.most_common(len(_CLASS_COLORS)))
    colors_by_label = dict(zip(frequent_labels, _CLASS_COLORS, strict=False))
    default_color = _FALLBACK_CLASS_COLOR if colors_by_label else plots.BLUE
    for axes, layer in zip(panels, plotted_layers.values(), strict=True):
        is_labeled = layer.labels != IGNORE_INDEX
        row_indices = (is_labeled if is_labeled.any() else ~is_labeled).nonzero().flatten()[:_MAX_POINT_COUNT]
        rows = layer.sample[row_indices].double()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            left_vectors, singular_values, _ = torch.pca_lowrank(rows, min(6, *rows.shape))
        points = torch.nn.functional.pad(left_vectors * singular_values, (0, 1))
        colors = [colors_by_label.get(label, default_color) for label in layer.labels[row_indices].long().tolist()]
        axes.scatter(*points.T[:2], s=4, linewidths=0, color=colors)
    legend = {
        class_names[label] if 0 <= label < len(class_names) else f"class {label}": color
        for label, color in colors_by_label.items()
    }
    if len(label_counts) > len(colors_by_label):
        legend["other classes"] = _FALLBACK_CLASS_COLOR
    if legend:
        _add_legend(figure, legend)
    return figure


def plot_history(table: pd.DataFrame, columns: list[str]) -> Figure:
    """Plot `columns` of `table`, which is indexed by step and layer, against the step."""
    figure, panels = plots.create_figure(9, 3.4, column_count=len(columns))
    for axes, column in zip(panels, columns, strict=True):
        values_by_layer = table[column].groupby(level=1, sort=False)
        for color, (name, values) in zip(_get_layer_colors(len(values_by_layer)), values_by_layer, strict=True):
            axes.plot(values.index.get_level_values(0), values, ".-", color=color, label=plots.format_label(name))
        axes.set(xlabel=table.index.names[0], ylabel=column)
    panels[-1].legend(frameon=False, fontsize=8)
    return figure
