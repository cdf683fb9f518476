"""Groups of identical and nearly identical samples, which must stay in one calibration split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors

from unalike.arrays import Array
from unalike.batching.batch import Batch
from unalike.compression.sketches import compute_sketches

_NEIGHBOR_COUNT = 12
# A set with more than this fraction of the distinct samples is a cluster of the data, such as a class.
_MAX_GROUP_FRACTION, _MIN_GROUP_SIZE_LIMIT = 1 / 24, 4
# A set with at most this spread, relative to the typical distance, is a group of duplicates whatever its size.
_NEGLIGIBLE_SPREAD = 0.015
# The typical distance is this quantile of the distances of random pairs, which a few outliers do not affect.
_TYPICAL_DISTANCE_QUANTILE = 0.75


class _Criterion(NamedTuple):
    """The definition of near-duplicates.

    Attributes:
        radii: The distances, relative to the typical distance, at which samples are linked.
        isolation_factor: A linked set is a group only if no other sample is within this multiple of the radius. In
            dense data, such as a table with two columns, every sample has close neighbors that are not its duplicates.
    """

    radii: Array
    isolation_factor: float


_VALUE_CRITERION = _Criterion(0.1 / 2.0 ** np.arange(14), 3.0)
# The largest radius is a cosine similarity of about 0.6, as between texts that share four of five tokens.
_TEXT_CRITERION = _Criterion(np.array([0.62, 0.52, 0.42, 0.3, 0.15, 1e-3]), 1.0)


def _label_components(item_count: int, sources: Array, targets: Array) -> Array:
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(item_count, item_count))
    return connected_components(graph, directed=False)[1]


def _compute_spreads(points: Array, labels: Array) -> Array:
    """Return the root mean square distance between two points with the same label, for each label."""
    sizes = np.bincount(labels)
    membership = coo_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    deviations = points - ((membership @ points) / sizes[:, None])[labels]
    return np.sqrt(2 * np.bincount(labels, np.square(deviations).sum(1)) / np.maximum(sizes - 1, 1))


def _link_near_duplicates(points: Array, criterion: _Criterion) -> tuple[Array, Array]:
    """Return the index pairs of the distinct `points` that are in a small, compact and isolated set."""
    point_count = len(points)
    pair_indices = np.random.default_rng(0).integers(point_count, size=(2, 2000))
    pair_distances = np.linalg.norm(points[pair_indices[0]] - points[pair_indices[1]], axis=1)
    points = points / np.quantile(pair_distances[pair_distances > 0], _TYPICAL_DISTANCE_QUANTILE)
    # The sketches of a narrow table have low rank, and neighbors are found much faster in its own dimension.
    variances, axes = np.linalg.eigh(points.T @ points)
    points = points @ axes[:, variances > 1e-13 * variances[-1]]
    neighbor_count = min(_NEIGHBOR_COUNT, point_count - 1)
    algorithm = "kd_tree" if points.shape[1] <= 4 else "brute"
    search = NearestNeighbors(n_neighbors=neighbor_count, algorithm=algorithm).fit(points)
    distances, targets = (array.ravel() for array in search.kneighbors())
    sources = np.repeat(np.arange(point_count), neighbor_count)
    max_group_size = max(_MIN_GROUP_SIZE_LIMIT, _MAX_GROUP_FRACTION * point_count)
    is_accepted_link = np.zeros(len(sources), bool)
    for radius in criterion.radii[criterion.radii >= distances.min()]:
        is_link = distances <= radius
        labels = _label_components(point_count, sources[is_link], targets[is_link])
        spreads = _compute_spreads(points, labels)
        # A chain of close samples has a spread above the radius.
        is_group = (spreads <= radius) & ((np.bincount(labels) <= max_group_size) | (spreads <= _NEGLIGIBLE_SPREAD))
        is_exit = (labels[sources] != labels[targets]) & (distances <= criterion.isolation_factor * radius)
        is_group[labels[sources[is_exit]]] = is_group[labels[targets[is_exit]]] = False
        is_accepted_link |= is_link & is_group[labels[sources]]
    return sources[is_accepted_link], targets[is_accepted_link]


def find_duplicate_groups(batches: Sequence[Batch], is_splittable: bool) -> Array:
    """Return a group ID for each sample of `batches`, or for each batch if not `is_splittable`.

    The IDs are consecutive from 0. Samples share an ID if they are equal apart from their padding, if they differ by
    noise that is small against the distance to every other sample, or if they are texts that share most tokens.
    """
    views, is_text = compute_sketches(batches, is_splittable)
    item_indices = np.flatnonzero(views[0][:, 0].isfinite())
    links = [(item_indices, item_indices)]
    for view in views if len(item_indices) else ():
        points = (torch.nn.functional.normalize(view) if is_text else view).numpy()[item_indices]
        # Rounding merges sketches that differ only by the rounding errors of batches with different shapes.
        keys = np.round(points[:, :8].sum(1), 9)
        _, first_indices, distinct_indices = np.unique(keys, return_index=True, return_inverse=True)
        representatives = item_indices[first_indices]
        links.append((item_indices, representatives[distinct_indices]))
        if len(first_indices) > 1 and is_splittable:
            criterion = _TEXT_CRITERION if is_text else _VALUE_CRITERION
            sources, targets = _link_near_duplicates(points[first_indices], criterion)
            links.append((representatives[sources], representatives[targets]))
    return _label_components(len(views[0]), *np.concatenate(links, axis=1))
