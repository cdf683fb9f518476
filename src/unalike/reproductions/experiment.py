"""Define the data classes that describe an experiment, its claims and its measurements."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from unalike.arrays import Array
from unalike.errors import InputError, create_unknown_name_error
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.jobs import Job, JobGrid
from unalike.reproductions.methods import BASELINE_METHOD

#: The value of each seed, by setting, method and metric.
Scores = dict[str, dict[str, dict[str, list[float]]]]

SCALES = ("smoke", "cpu", "paper")


@dataclass(frozen=True)
class Design:
    """The protocol of an experiment at one scale.

    Args:
        jobs: The jobs, by setting and method.
        deviations: A description of how the protocol differs from the paper's.
        seed_count: The number of seeds on which each job runs after tuning.
    """

    jobs: JobGrid
    deviations: str
    seed_count: int = 3

    def get_candidates(self) -> dict[tuple[str, str], Sequence[Job]]:
        """Return the candidate jobs of each (setting, method) pair."""
        return {
            (setting, method): [jobs] if isinstance(jobs, Job) else jobs
            for setting, jobs_by_method in self.jobs.items()
            for method, jobs in jobs_by_method.items()
        }

    def list_datasets(self) -> list[DatasetSpec]:
        """Return the distinct datasets that the jobs read."""
        return list(dict.fromkeys(spec for jobs in self.get_candidates().values() for spec in jobs[0].list_datasets()))


@dataclass(frozen=True)
class Claim:
    """The claim that `metric` is higher or lower for `method` than for `baseline` in `setting`.

    Args:
        source: The table or figure of the paper.
        setting: The name of the dataset and network.
        metric: The name of the compared metric.
        method: The name of the method.
        baseline: The name of another method, or a constant.
        direction: 1 for higher, -1 for lower, and 0 for a comparison about which the paper claims nothing.
        published: The published values of `baseline` and `method`, if they are on the scale of `metric`.
        guard_metric: For a claim about a generalization gap, the metric of a `Baseline` that must not get worse.
    """

    source: str
    setting: str
    metric: str
    method: str
    baseline: str | float = BASELINE_METHOD
    direction: int = 0
    published: tuple[float, float] | None = None
    guard_metric: str | None = None


def create_table_claims(
    source: str, metric: str, methods: Iterable[str], values_by_setting: Mapping[str, Sequence[float]]
) -> list[Claim]:
    """Return the claims of a published table whose columns are `methods`. The first method is the baseline."""
    baseline, *compared_methods = methods
    return [
        Claim(source, setting, metric, method, baseline, int(np.sign(value - baseline_value)), (baseline_value, value))
        for setting, (baseline_value, *values) in values_by_setting.items()
        for method, value in zip(compared_methods, values, strict=True)
    ]


@dataclass(frozen=True)
class Plot:
    """The content of one figure.

    Args:
        file_stem: The name of the PNG file, without its suffix.
        title: The title of the figure.
        chart_type: A series is (x, y) for "lines" and "scatter", (x, y, class) for "class_scatter", a vector for
            "histograms", and an array of shape (count, channels, height, width) for "images".
        panels: The series, by panel title and legend label.
    """

    file_stem: str
    title: str
    chart_type: Literal["lines", "scatter", "class_scatter", "histograms", "images"]
    panels: Mapping[str, Mapping[str, Any]]
    x_label: str = ""
    y_label: str = ""
    use_log_x: bool = False


@dataclass
class Measurements:
    """The outputs of an experiment. Each field is keyed by setting and then by method.

    Args:
        jobs: The job that ran.
        scores: The value of each seed, by metric.
        arrays: The arrays of the seeds that returned one, by name.
    """

    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)
    arrays: dict[str, dict[str, dict[str, list[Array]]]] = field(default_factory=dict)

    def stack_sweep_scores(self, setting: str, metric: str) -> Array:
        """Return `metric` with shape (seeds, jobs), for a `setting` whose jobs sweep one parameter."""
        return np.array([self.scores[setting][method][metric] for method in self.jobs[setting]]).T

    def compute_mean_arrays(self, array_name: str, methods: Iterable[str] | None = None) -> dict[str, dict[str, Array]]:
        """Return the mean of the array `array_name` over the seeds that returned it, by setting and method."""
        mean_arrays = {
            setting: {
                method: np.mean(arrays_by_method[method][array_name], 0)
                for method in methods or arrays_by_method
                if array_name in arrays_by_method.get(method, ())
            }
            for setting, arrays_by_method in self.arrays.items()
        }
        return {setting: means_by_method for setting, means_by_method in mean_arrays.items() if means_by_method}

    def compute_mean_curves(self, array_name: str) -> dict[str, dict[str, tuple[Array, Array]]]:
        """Return `compute_mean_arrays(array_name)` as (epoch numbers, values), for arrays with one entry per epoch."""
        return {
            setting: {method: (np.arange(1, len(curve) + 1), curve) for method, curve in curves_by_method.items()}
            for setting, curves_by_method in self.compute_mean_arrays(array_name).items()
        }


@dataclass(frozen=True)
class Experiment:
    """The part of a paper that one `unalike reproduce` command runs.

    Args:
        name: The name on the command line.
        title: The main claim, as a sentence.
        sources: The tables and figures that the experiment covers.
        paper_design: The published protocol, as far as the paper specifies it.
        claims: The claims to evaluate.
        baselines: A claim is evaluated only if its setting has at least one baseline, and all of them are valid.
        cpu_design: A shorter protocol on the same datasets, if one exists that yields valid baselines.
        requirements: The data and hardware that `paper_design` requires, shown if `cpu_design` is None.
        smoke_settings: The settings whose methods a smoke test runs. The default is the first setting.
        create_plots: Returns the figures for the measurements.
        derive_scores: Adds, in place, the scores that are computed from the runs of several jobs.
    """

    name: str
    title: str
    sources: str
    paper_design: Design
    claims: Sequence[Claim]
    baselines: Sequence[Baseline]
    cpu_design: Design | None = None
    requirements: str = "a GPU"
    smoke_settings: Sequence[str] = ()
    create_plots: Callable[[Measurements], list[Plot]] = lambda _: []
    derive_scores: Callable[[Measurements], None] = lambda _: None

    def __post_init__(self) -> None:
        if self.cpu_design is None:
            return
        paper_dataset_names = {spec.name for spec in self.paper_design.list_datasets()}
        if not {spec.name for spec in self.cpu_design.list_datasets()} <= paper_dataset_names:
            raise ValueError(f"The cpu_design of {self.name} reads a dataset that paper_design does not use.")

    def get_design(self, scale: str) -> Design:
        """Return the design for `scale`, which is one of `SCALES`. The "smoke" scale uses `paper_design`."""
        if scale not in SCALES:
            raise create_unknown_name_error("scale", scale, SCALES)
        if scale != "cpu":
            return self.paper_design
        if self.cpu_design is None:
            raise InputError(
                f"{self.name} has no cpu scale, because a short run cannot test its claims. --scale paper runs it and "
                f"requires {self.requirements}. --scale smoke tests the code."
            )
        return self.cpu_design
