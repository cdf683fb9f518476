"""Score the model that `compare` saves against scikit-learn's default MLPClassifier, on held-out rows.

    python benchmarks/saved_model.py TABLE_DIRECTORY OUTPUT.json [MAX_ROW_COUNT]

A table is NAME.csv.gz, or NAME_train.csv.gz with NAME_test.csv.gz. Splits already in OUTPUT.json are not rerun.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import unalike
from unalike.comparison import protocol
from unalike.jobs.files import write_atomically

#: The tables alternate in alphabetical order. The training recipe was selected on the development tables only.
TABLE_NAMES_BY_ROLE = {
    "Development": ("adult", "house_votes", "letter", "sonar"),
    "Held out": ("colon", "isolet", "shuttle", "spambase"),
}
FOLD_COUNT = 3


def load_splits(table_directory, name, max_row_count):
    """Return (train, test) tables: the predefined split if there is one, and cross-validation folds otherwise."""

    def read_table(stem):
        return pd.read_csv(table_directory / f"{stem}.csv.gz", dtype={"label": str})

    if (table_directory / f"{name}_test.csv.gz").exists():
        return [
            (read_table(f"{name}_train").sample(frac=1, random_state=0)[:max_row_count], read_table(f"{name}_test"))
        ]
    table = read_table(name)
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0).split(table, table["label"])
    return [(table.iloc[train][:max_row_count], table.iloc[test]) for train, test in folds]


def compute_correctness(train, test):
    """Return, for each model, whether its prediction of each row of `test` is correct."""
    model = unalike.compare(train, task="classification", methods="decov", seeds=2, n_jobs=1).model
    encoded_train, encoded_test = model.read(train), model.read(test)
    standard_preprocessing = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), make_column_selector(dtype_include="category")),
    )
    predictions = {"saved": model.predict(encoded_test)}
    for name, scaler, x, x_test in (
        ("usual", standard_preprocessing, encoded_train.examples, encoded_test.examples),
        ("encoded", StandardScaler(), encoded_train.inputs.values, encoded_test.inputs.values),
    ):
        with warnings.catch_warnings(action="ignore"):
            predictions[name] = (
                make_pipeline(scaler, MLPClassifier(random_state=0)).fit(x, train["label"]).predict(x_test)
            )
    return {
        name: (predicted_labels == test["label"].to_numpy()).astype(int).tolist()
        for name, predicted_labels in predictions.items()
    }


def main(table_directory, output_path, max_row_count=None):
    protocol.REFERENCE_MODEL_NAMES = ()  # The reference models do not affect the saved model.
    correctness_by_split = json.loads(output_path.read_text()) if output_path.exists() else {}
    print(
        "| Half | Table | Saved model | Lead over `MLPClassifier` | Lead, on the same inputs |\n|---|---|---|---|---|"
    )
    advantages_by_role = {role: [] for role in TABLE_NAMES_BY_ROLE}
    for role, names in TABLE_NAMES_BY_ROLE.items():
        for name in names:
            split_results = []
            for index, (train, test) in enumerate(load_splits(table_directory, name, max_row_count)):
                if (key := f"{name}, split {index}, {len(train)} rows") not in correctness_by_split:
                    correctness_by_split[key] = compute_correctness(train, test)
                    write_atomically(output_path, json.dumps(correctness_by_split))
                split_results.append(correctness_by_split[key])
            saved_model_scores, *baseline_scores = (
                100 * np.concatenate([split_result[model] for split_result in split_results])
                for model in split_results[0]
            )
            differences = saved_model_scores - np.array(baseline_scores)
            advantages_by_role[role].append(differences.mean(1))
            cells = [
                f"{row_differences.mean():+.2f} ± {1.96 * row_differences.std() / len(row_differences) ** 0.5:.2f}"
                for row_differences in differences
            ]
            print(f"| {role} | {name} | {saved_model_scores.mean():.2f} | {' | '.join(cells)} |", flush=True)
    for role, advantages in (advantages_by_role | {"Both": np.concatenate(list(advantages_by_role.values()))}).items():
        print(f"| {role} | mean | | {' | '.join(f'{advantage:+.2f}' for advantage in np.mean(advantages, 0))} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
