"""The report's Matplotlib figures: training curves, and t-SNE plots of features."""

from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cpg3d.models.losses import LOSS_LABELS, LOSS_NAMES

CURVE_PANELS = {"training losses": LOSS_NAMES, "val IoU": ("val_iou",)}
"""The title of each panel, and the metrics that it plots."""
MARKER_POINT_LIMIT = 50
"""A curve with fewer points than this has a marker at each one."""
LEGEND_ROW_LIMIT = 21
"""The legend gains a column at each multiple of this many classes."""


class LabelledFeatures(NamedTuple):
    features: np.ndarray
    """(samples, feature dimension)."""
    categories: list[str]
    """The class name of each sample."""


def get_metric_label(name: str) -> str:
    return LOSS_LABELS.get(name, name).replace("_", " ")


def plot_training_curves(metrics: list[dict[str, Any]]) -> Figure:
    """Plot the records of a run's `metrics.jsonl` by step. Metrics that are absent or always 0 are omitted."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panel_axes = figure.subplots(1, len(CURVE_PANELS))
    for axes, (title, names) in zip(panel_axes, CURVE_PANELS.items(), strict=True):
        for name in names:
            records = [record for record in metrics if record.get(name) is not None]
            steps = [record["step"] for record in records]
            values = [record[name] for record in records]
            if any(values):
                marker = "." if len(values) < MARKER_POINT_LIMIT else ""
                axes.plot(steps, values, label=get_metric_label(name), marker=marker)
        axes.set(title=title, xlabel="step")
    figure.axes[0].legend(ncols=3, fontsize="small")
    return figure


def plot_feature_embeddings(feature_sets: dict[str, LabelledFeatures]) -> Figure:
    """Plot a 2D t-SNE embedding of each feature set in its own panel, coloured by class."""
    from sklearn.manifold import TSNE

    classes = sorted({category for feature_set in feature_sets.values() for category in feature_set.categories})
    colour_map = matplotlib.colormaps["tab20"]
    colours = {name: colour_map(index % colour_map.N) for index, name in enumerate(classes)}

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panel_axes = figure.subplots(1, len(feature_sets), squeeze=False)[0]
    for axes, (name, (features, categories)) in zip(panel_axes, feature_sets.items(), strict=True):
        tsne = TSNE(perplexity=min(30, len(features) / 3), init="random", random_state=0)
        x, y = tsne.fit_transform(features).T
        axes.scatter(x, y, s=10, color=[colours[category] for category in categories])
        axes.set(title=f"{name} features", xticks=[], yticks=[])

    handles = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours.values()]
    column_count = 1 + len(classes) // LEGEND_ROW_LIMIT
    legend = figure.legend(handles, classes, loc="outside right center", fontsize="small", ncols=column_count)
    # Class names come from the user's files, and may contain `$`.
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure
