"""Run the regularization suite and write its tables to docs/results/regularization.md.

    python -m benchmarks.suite DATA FASHION_MNIST [TASK ...] [--alternatives [NAME ...]] [--bf16] [--rerun-default]

Without a TASK, all tasks run, followed by "sizes", which varies the batch size and the width. Repeating a command
resumes it. --rerun-default reruns only the default of `attach`, with the baseline's stored settings and seeds.
"""

import argparse
import json
import re
from ast import literal_eval
from dataclasses import replace
from pathlib import Path

from benchmarks.suite import tables
from benchmarks.suite.methods import ALTERNATIVES, BASELINE_GRID, DEFAULT_METHOD, Method
from benchmarks.suite.networks import PRETRAINED_BUILDERS
from benchmarks.suite.runs import TrainingConfig, find_best_accuracy_index, find_best_reuse_index, run_training
from benchmarks.suite.tasks import TASKS
from unalike.jobs.journal import Journal
from unalike.jobs.tuning import Tuner

SIZE_VARIATIONS = {
    "mnist-few": [
        ("batch_size", 4),
        ("batch_size", 16),
        ("batch_size", 512),
        ("width", 32),
        ("width", 512),
        ("width", 2048),
    ],
    "isolet-unseen": [("batch_size", 4), ("batch_size", 16), ("batch_size", 512), ("width", 32)],
}


def _group_by_metric(records):
    return {key: [record[key].round(3).tolist() for record in records] for key in records[0] if key != "seconds"}


def _format_size_label(task_name, field, value):
    return f"{task_name}, {field.removesuffix('_size')} {value}"


def run_task(name, run_trials, alternatives):
    """Tune the baseline, tune each alternative on its settings, and run the selected settings on new seeds."""
    task = TASKS[name]
    # Fine-tuning has too few steps for weight decay to have an effect.
    baselines = [
        (factor, decay) for factor, decay in BASELINE_GRID if decay == 0.3 or task.network not in PRETRAINED_BUILDERS
    ]
    grid = [TrainingConfig(name, baseline, Method()) for baseline in baselines]
    selected_configs = Tuner(run_trials, find_best_accuracy_index).select_settings({tables.BASELINE_LABEL: grid})
    baseline_config = selected_configs[tables.BASELINE_LABEL]
    selected_configs[tables.DEFAULT_LABEL] = replace(baseline_config, method=DEFAULT_METHOD)
    tuner = Tuner(run_trials, find_best_reuse_index if task.reuse else find_best_accuracy_index)
    if task.reuse:
        selected_configs |= tuner.select_settings(
            {tables.WEIGHT_DECAY_LABEL: grid}
        )  # The journal has these runs already.
        selected_configs[tables.UNTRAINED_LABEL] = replace(baseline_config, baseline=None)
    candidates = {
        label: [replace(baseline_config, method=method) for method in methods]
        for label, methods in alternatives.items()
    }
    selected_configs |= {label: configs[0] for label, configs in candidates.items()}
    selected_configs |= tuner.select_settings(
        {label: configs for label, configs in candidates.items() if len(configs) > 1}
    )
    return {
        label: _group_by_metric(records)
        | {"settings": repr((selected_configs[label].baseline, selected_configs[label].method))}
        for label, records in tuner.run_final_seeds(selected_configs, seed_count=5 if task.is_held_out else 3).items()
    }


def run_sizes(run_trials):
    results, tuner = {}, Tuner(run_trials, find_best_accuracy_index)
    for name, variations in SIZE_VARIATIONS.items():
        baseline_config = tuner.select_settings(
            {name: [TrainingConfig(name, baseline, Method()) for baseline in BASELINE_GRID]}
        )[name]
        for field, value in variations:
            resized_config = replace(baseline_config, **{field: value})
            paired_configs = {
                tables.BASELINE_LABEL: resized_config,
                tables.DEFAULT_LABEL: replace(resized_config, method=DEFAULT_METHOD),
            }
            final_records = tuner.run_final_seeds(paired_configs, seed_count=3)
            results[_format_size_label(name, field, value)] = {
                label: _group_by_metric(records) for label, records in final_records.items()
            }
    return results


def _load_results(name):
    return json.loads((tables.RESULTS_DIRECTORY / f"{name}.json").read_text())


def rerun_default(results, name, run_trials, **field):
    """Return a task's stored `results` with new runs of the default method."""
    baseline = literal_eval(re.match(r"\((\(.*?\))", _load_results(name)[tables.BASELINE_LABEL]["settings"])[1])
    config, seed_count = (
        TrainingConfig(name, baseline, DEFAULT_METHOD, **field),
        len(results[tables.BASELINE_LABEL]["accuracy"]),
    )
    (records,) = (
        Tuner(run_trials, find_best_accuracy_index).run_final_seeds({tables.DEFAULT_LABEL: config}, seed_count).values()
    )
    return results | {tables.DEFAULT_LABEL: _group_by_metric(records)}


def rerun_default_sizes(run_trials):
    results = _load_results("sizes")
    for name, variations in SIZE_VARIATIONS.items():
        for field, value in variations:
            label = _format_size_label(name, field, value)
            results[label] = rerun_default(results[label], name, run_trials, **{field: value})
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "directories", nargs=2, help="the data, as benchmarks/suite/tasks.py names it, and Fashion-MNIST's files"
    )
    parser.add_argument("tasks", nargs="*")
    parser.add_argument(
        "--alternatives", nargs="*", choices=list(ALTERNATIVES), default=list(ALTERNATIVES), help="by default all"
    )
    parser.add_argument("--bf16", action="store_true", help="train all but the MLPs under bfloat16 autocast")
    parser.add_argument("--journal", type=Path, default=Path("unalike-suite"))
    parser.add_argument("--rerun-default", action="store_true", help="run only the default again")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    journal = Journal(options.journal, options.bf16, options.jobs, None, 0)

    def run_trials(trials):
        configs = [replace(config, seed=seed) for _, config, seed in trials]
        return journal.run_tasks(run_training, configs, lambda _: (tuple(options.directories), options.bf16))

    tables.RESULTS_DIRECTORY.mkdir(exist_ok=True)
    for name in options.tasks or [*TASKS, "sizes"]:
        alternatives = {label: ALTERNATIVES[label] for label in options.alternatives}
        if options.rerun_default:
            results = (
                rerun_default_sizes(run_trials)
                if name == "sizes"
                else rerun_default(_load_results(name), name, run_trials)
            )
        else:
            results = run_sizes(run_trials) if name == "sizes" else run_task(name, run_trials, alternatives)
        (tables.RESULTS_DIRECTORY / f"{name}.json").write_text(json.dumps(results) + "\n")
        print(name, flush=True)
    tables.PAGE_PATH.write_text(tables.render_page(), encoding="utf-8")


if __name__ == "__main__":
    main()
