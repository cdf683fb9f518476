"""Time the overhead of `attach` on a training step, and the estimator against peers: python benchmarks/training.py"""

import warnings
from copy import deepcopy

import timm
import torch
from measure import format_quartiles, print_header, print_row, time_calls

import unalike
from unalike.models.networks import build_mlp

PENALTIES = ("wld-blocks", "wld-direct", "wld-logdet")
#: The unit count of the regularized layer and the batch size.
MLP_SIZES = [(128, 128), (160, 96), (1024, 128), (3072, 192), (6144, 512), (8192, 128)]


def create_training_step(model, x, penalty, bf16=False):
    model = deepcopy(model)
    if penalty:
        unalike.attach(model, penalty=penalty)
    optimizer, y = torch.optim.AdamW(model.parameters()), torch.arange(len(x), device=x.device) % 10

    def run_step():
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, bf16):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()

    return run_step


def benchmark_mlp(unit_count, row_count):
    model, x = build_mlp([784], 10, hidden_widths=(256, unit_count)), torch.randn(row_count, 784)
    baseline_quartiles, *regularized_quartiles = time_calls(
        *(create_training_step(model, x, penalty) for penalty in (None, *PENALTIES)),
        duration_seconds=1.5,
        warmup_count=1,
    )
    print_row(
        f"MLP 784-256-{unit_count}-10, {row_count} rows",
        format_quartiles(baseline_quartiles),
        *(f"{quartiles[1] / baseline_quartiles[1] - 1:+.0%}" for quartiles in regularized_quartiles),
    )


def benchmark_large_model(name, model, x, microbatch_count, unit_count):
    """Scale the step on `x` by `microbatch_count`. The penalty is timed separately, as it is below the step's noise."""
    (baseline_quartiles,) = time_calls(create_training_step(model, x, None), warmup_count=1)
    h, g = (
        torch.randn(microbatch_count * len(x), unit_count).abs().requires_grad_(),
        torch.randn(microbatch_count * len(x), unit_count),
    )
    penalty_quartiles = time_calls(
        *(lambda penalty=penalty: torch.autograd.grad(unalike.diversify(h, penalty), h, g) for penalty in PENALTIES)
    )
    baseline_quartiles = [microbatch_count * value for value in baseline_quartiles]
    print_row(
        name,
        format_quartiles(baseline_quartiles),
        *(f"{quartiles[1] / baseline_quartiles[1]:+.3%}" for quartiles in penalty_quartiles),
    )


def create_distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = DistilBertForSequenceClassification(DistilBertConfig(num_labels=10))
    model.register_forward_hook(lambda _, __, output: output.logits)
    return model


def benchmark_estimators(row_count, column_count):
    from sklearn.datasets import make_classification
    from sklearn.neural_network import MLPClassifier
    from skorch import NeuralNetClassifier

    from unalike.sklearn import DiverseClassifier

    x, y = make_classification(row_count, column_count, random_state=0)
    x = x.astype("float32")
    estimator = DiverseClassifier(penalty=None, epochs=10, batch_size=128)
    sklearn_estimator = MLPClassifier(estimator.hidden, max_iter=10, batch_size=128, tol=0)
    options = {"criterion": torch.nn.CrossEntropyLoss, "optimizer": torch.optim.AdamW, "optimizer__fused": True}
    skorch_estimator = NeuralNetClassifier(
        build_mlp([column_count], 2), max_epochs=10, train_split=None, verbose=0, **options
    )
    quartiles = [
        time_calls(lambda model=model: model.fit(x, y), warmup_count=1)[0]
        for model in (estimator, sklearn_estimator, skorch_estimator)
    ]
    print_row(
        f"{row_count:,} x {column_count}",
        *map(format_quartiles, quartiles),
        f"{min(quartiles[1][1], quartiles[2][1]) / quartiles[0][1]:.1f}x",
    )


def main():
    warnings.simplefilter("ignore")  # MLPClassifier has not converged after ten epochs.
    print_header("Model and batch", "Plain step, ms", "With the default", "With `wld-direct`", "With `wld-logdet`")
    for unit_count, row_count in MLP_SIZES:
        benchmark_mlp(unit_count, row_count)
    benchmark_large_model(
        "DistilBERT, 32 texts of 32 tokens",
        create_distilbert(),
        torch.randint(30_000, (32, 32)),
        microbatch_count=1,
        unit_count=768,
    )
    images = torch.randn(8, 3, 224, 224)  # A batch of 256 needs over 20 GB.
    benchmark_large_model(
        "ResNet-50, 256 images of 224 px", timm.create_model("resnet50"), images, microbatch_count=32, unit_count=2048
    )
    print_header("Rows x columns", "`DiverseClassifier.fit`, ms", "`MLPClassifier`, ms", "skorch, ms", "Speed-up")
    for shape in [(1000, 20), (10_000, 500)]:
        benchmark_estimators(*shape)


if __name__ == "__main__":
    main()
