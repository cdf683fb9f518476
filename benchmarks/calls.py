"""Time each feature in Python, as a command and in a peer library: python benchmarks/calls.py IMAGE_DIRECTORY"""

import shutil
import subprocess
import sys
import tempfile
import warnings
from contextlib import chdir
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch_pruning
from fairlearn.metrics import MetricFrame
from joblib.externals.loky import get_reusable_executor
from measure import print_header, print_row, time_calls, time_once
from sklearn.datasets import make_classification
from sklearn.metrics import accuracy_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch_runs import time_audit_in_skorch, time_comparison_in_skorch

import unalike
from unalike.auditing.learners import BuiltinLearner
from unalike.data.dataset import DataRequest
from unalike.data.images import ImageFiles, find_images
from unalike.data.preprocessing import ImageInputs
from unalike.data.sources import load_dataset
from unalike.inference.predictor import get_pretrained_preprocessing
from unalike.models.architectures import Architecture
from unalike.training.supervised_run import Regularizers

MODEL_NAME = "resnet18.a1_in1k"


def time_command(name, input_description, python_seconds, arguments, peer_name, peer_seconds):
    """Time the command with these `arguments`, and print its table row."""
    command = [sys.executable, "-m", "unalike", *arguments.split(), "--overwrite"]
    command_seconds = time_once(lambda: subprocess.run(command, check=True, capture_output=True))
    print_row(
        name,
        input_description,
        f"{python_seconds:.3g}",
        f"{command_seconds:.3g}",
        peer_name,
        f"{peer_seconds:.3g}",
        f"{peer_seconds / python_seconds:.2g}x",
    )


def measure_median_seconds(*calls):
    return [median / 1e3 for _, median, _ in time_calls(*calls, duration_seconds=0.5, warmup_count=1)]


def prune_by_magnitude(model, example):
    model, importance = deepcopy(model), torch_pruning.importance.GroupMagnitudeImportance()
    torch_pruning.pruner.BasePruner(model, example, importance, pruning_ratio=0.3, ignored_layers=[model.fc]).step()


def benchmark_image_jobs(paths):
    directory, input_description = Path(f"photographs{len(paths)}"), f"{len(paths)} images"
    directory.mkdir()
    for index, path in enumerate(paths):
        shutil.copy(path, directory / f"{index}{path.suffix}")
    architecture = Architecture.from_name(MODEL_NAME)
    preprocessing = get_pretrained_preprocessing(architecture, None)
    model = architecture.create_timm_model(preprocessing["shape"], None, pretrained=True).eval()
    batches = ImageInputs(ImageFiles(tuple(paths), (224, 224)), preprocessing)[np.arange(len(paths))].split(8)
    unalike.inspect(model, list(batches[:1]), estimate=False)  # This warm-up loads the kernels.
    with torch.no_grad():
        forward_seconds = time_once(lambda: [model(batch) for batch in batches])
    python_seconds = time_once(lambda: unalike.inspect(model, list(batches), estimate=False))
    time_command(
        "`inspect`",
        input_description,
        python_seconds,
        f"inspect {MODEL_NAME} {directory} --no-estimate --out seen",
        "Forward passes",
        forward_seconds,
    )
    python_seconds = time_once(lambda: unalike.shrink(model, list(batches), flops=0.5))
    peer_seconds = time_once(lambda: prune_by_magnitude(model, batches[0][:1]))
    time_command(
        "`shrink`",
        input_description,
        python_seconds,
        f"shrink {MODEL_NAME} {directory} --flops 0.5 --out small",
        "Torch-Pruning",
        peer_seconds,
    )


def create_table(row_count):
    """Return a table with three classes and 20 feature columns, and write it to table.csv."""
    x, y = make_classification(row_count, n_informative=8, n_classes=3, random_state=row_count)
    frame = pd.DataFrame(x.round(4)).add_prefix("x").assign(label=y)
    frame.to_csv("table.csv", index=False)
    return frame


def benchmark_training_jobs(row_count):
    """Time `compare` and `audit`, including the start of their two worker processes."""
    frame, input_description, comparisons = create_table(row_count), f"{row_count:,} rows", []
    python_seconds = time_once(lambda: comparisons.append(unalike.compare(frame, n_jobs=2)))
    get_reusable_executor().shutdown()
    time_command(
        "`compare`",
        input_description,
        python_seconds,
        "compare table.csv --out run",
        "skorch",
        time_comparison_in_skorch(comparisons[0]),
    )
    learner = BuiltinLearner.from_name(load_dataset(DataRequest("table.csv")), None, Regularizers(), "cpu")
    python_seconds = time_once(
        lambda: unalike.audit(learner, np.arange(row_count), frame["label"].astype(str), n_jobs=2)
    )
    get_reusable_executor().shutdown()
    time_command(
        "`audit`, training",
        input_description,
        python_seconds,
        "audit table.csv --out audit",
        "skorch",
        time_audit_in_skorch(frame),
    )


def benchmark_inference_jobs(row_count):
    frame, input_description, model = create_table(row_count), f"{row_count:,} rows", unalike.load("run")
    x, y, groups = frame.drop(columns="label"), frame["label"], (frame["x0"] > 0).rename("side")
    peer_model = make_pipeline(StandardScaler(), MLPClassifier((256, 128), max_iter=1)).fit(x[:1000], y[:1000])
    python_seconds, peer_seconds = measure_median_seconds(lambda: model.predict(x), lambda: peer_model.predict(x))
    time_command(
        "`predict`",
        input_description,
        python_seconds,
        "predict run table.csv --out predicted.csv",
        "scikit-learn",
        peer_seconds,
    )
    predictions = pd.Series(peer_model.predict(x), name="guess")
    pd.concat([y, predictions, groups], axis=1).to_csv("scored.csv", index=False)
    python_seconds, peer_seconds = measure_median_seconds(
        lambda: unalike.audit(None, test=(predictions, y, groups)),
        lambda: MetricFrame(
            metrics=accuracy_score, y_true=y, y_pred=predictions, sensitive_features=groups, control_features=y
        ),
    )
    arguments = "audit scored.csv --predictions guess --group side --out audit"
    time_command("`audit`, predictions", input_description, python_seconds, arguments, "Fairlearn", peer_seconds)


def main(image_directory):
    warnings.simplefilter("ignore")  # The peer's MLP warns about convergence, which does not affect its speed.
    paths = [path.resolve() for path in find_images(image_directory)[0]]
    np.random.default_rng(0).shuffle(paths)
    print_header("Call", "Input", "Python, s", "Command, s", "Peer", "Peer, s", "Speed-up")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for image_count in (32, 256):
            benchmark_image_jobs(paths[:image_count])
        for row_count in (1_000, 10_000):
            benchmark_training_jobs(row_count)
        for row_count in (1_000, 200_000):
            benchmark_inference_jobs(row_count)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
