"""Render the suite's stored results as the tables of docs/results/regularization.md."""

import json

import numpy as np
from scipy import stats

from benchmarks.pages import DOCS_DIRECTORY, format_markdown_table, replace_section
from benchmarks.suite.methods import ALTERNATIVES, DEFAULT_LABEL, LOGDET_LABEL
from benchmarks.suite.tasks import TASKS

PAGE_PATH, RESULTS_DIRECTORY = DOCS_DIRECTORY / "results/regularization.md", DOCS_DIRECTORY / "results/regularization"
BASELINE_LABEL, UNTRAINED_LABEL, WEIGHT_DECAY_LABEL = "plain", "before training", "weight decay"
METRIC_TITLES = {"accuracy": "Accuracy", "probe": "Probe", "neighbour": "1-NN", "whitened": "Whitened 1-NN"}


def load_results(task_name):
    results = json.loads((RESULTS_DIRECTORY / f"{task_name}.json").read_text())
    return {
        key: {name: value if isinstance(value, str | dict) else np.array(value) for name, value in values.items()}
        for key, values in results.items()
    }


def format_interval(values, unit=""):
    """Format the mean over seeds with its Student's t 95% interval."""
    margin = stats.t.isf(0.025, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):+.1f}{unit} ({np.mean(values) - margin:+.1f} to {np.mean(values) + margin:+.1f})"


def compute_gain(task, method, metric, reference_method=BASELINE_LABEL):
    return np.subtract(task[method][metric], task[reference_method][metric])


def _compare_worst_classes(task):
    """Return the default's effect on `task`: on the top decile of class gaps, and on those classes' test error.

    The classes are selected on the baseline's other seeds, to avoid regression to the mean.
    """
    gaps = {method: task[method]["class gaps"] for method in (BASELINE_LABEL, DEFAULT_LABEL)}
    class_count = gaps[BASELINE_LABEL].shape[1] // 10
    worst_gaps = {method: np.sort(values)[:, -class_count:].mean(1) for method, values in gaps.items()}
    class_indices = (gaps[BASELINE_LABEL].sum(0) - gaps[BASELINE_LABEL]).argsort()[:, -class_count:]
    errors = np.take_along_axis(compute_gain(task, DEFAULT_LABEL, "class errors"), class_indices, 1).mean(1)
    return 100 * (worst_gaps[DEFAULT_LABEL] / worst_gaps[BASELINE_LABEL] - 1), errors


def format_mean_gain(tasks, method, metric, reference_method=BASELINE_LABEL):
    """Format the mean gain over the tasks that have `metric`, on the seeds that all of them have."""
    gains = [compute_gain(task, method, metric, reference_method) for task in tasks if metric in task[method]]
    seed_count = min(map(len, gains))
    return format_interval(np.mean([values[:seed_count] for values in gains], 0))


def list_common_methods(tasks):
    """Return the methods that ran on all `tasks`."""
    return [method for method in (DEFAULT_LABEL, *ALTERNATIVES) if all(method in task for task in tasks)]


def build_mean_table(tasks):
    """Return the mean gain of each common method, and of the default over its logdet form."""
    methods = list_common_methods(tasks)
    return [
        [f"Mean over {len(tasks)} tasks", *METRIC_TITLES.values()],
        *([method, *(format_mean_gain(tasks, method, metric) for metric in METRIC_TITLES)] for method in methods),
        [
            f"{DEFAULT_LABEL} against logdet",
            *(format_mean_gain(tasks, DEFAULT_LABEL, metric, LOGDET_LABEL) for metric in METRIC_TITLES),
        ],
    ]


def build_accuracy_table(tasks, methods):
    """Return the baseline's accuracy and each method's difference from it, by task."""
    rows = [["Accuracy", BASELINE_LABEL, *methods]]
    for name, task in tasks.items():
        gains = (format_interval(compute_gain(task, method, "accuracy")) for method in methods)
        rows.append([name, f"{np.mean(task[BASELINE_LABEL]['accuracy']):.1f}", *gains])
    return rows


def build_task_table(tasks):
    def format_cell(task, metric):
        if metric not in task[BASELINE_LABEL]:
            return ""
        return (
            f"{np.mean(task[BASELINE_LABEL][metric]):.1f}, {format_interval(compute_gain(task, DEFAULT_LABEL, metric))}"
        )

    def format_untrained_scores(task):
        return (
            " / ".join(f"{task[UNTRAINED_LABEL][metric].mean():.1f}" for metric in list(METRIC_TITLES)[1:])
            if UNTRAINED_LABEL in task
            else ""
        )

    return [
        ["Plain, and `attach`'s change", *METRIC_TITLES.values(), "Those three before training"],
        *(
            [name, *(format_cell(task, metric) for metric in METRIC_TITLES), format_untrained_scores(task)]
            for name, task in tasks.items()
        ),
    ]


def render_page():
    """Return the page with its tables regenerated from the stored results."""
    page = PAGE_PATH.read_text(encoding="utf-8")
    held_out_tasks, development_tasks = (
        {name: load_results(name) for name, task in TASKS.items() if task.is_held_out == is_held_out}
        for is_held_out in (True, False)
    )
    tasks_with_alternatives = [task for task in development_tasks.values() if ALTERNATIVES.keys() <= task.keys()]
    gaps, errors = _compare_worst_classes(development_tasks["cifar100"])
    sections = {
        "held-out": [
            build_mean_table(list(held_out_tasks.values())),
            build_accuracy_table(held_out_tasks, list_common_methods(held_out_tasks.values())),
        ],
        "development": [build_mean_table(list(development_tasks.values())), build_task_table(development_tasks)],
        "alternatives": [build_mean_table(tasks_with_alternatives)[:-1]],
        "classes": [
            [
                ["`attach` on cifar100", "Change (95%)"],
                ["The worst tenth of the class gaps", format_interval(gaps, "%")],
                ["Those classes' test error, points", format_interval(errors)],
            ]
        ],
        "sizes": [[row[:3] for row in build_task_table(load_results("sizes"))]],
    }
    for name, tables in sections.items():
        page = replace_section(page, name, "\n\n".join(map(format_markdown_table, tables)))
    return page
