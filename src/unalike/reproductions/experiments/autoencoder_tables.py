"""Declare the dimensionality reduction experiments of section 3.2.3 of the thesis and of Publication IV."""

from dataclasses import replace

import numpy as np

from unalike import penalties
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements, Plot, create_table_claims
from unalike.reproductions.experiments.wld import create_wld_method
from unalike.reproductions.methods import (
    ATTACH_METHOD,
    ATTACHED_LOGDET,
    BASELINE_METHOD,
    Factory,
    Method,
    create_adam_schedule,
)
from unalike.reproductions.reconstruction import (
    ALPHAS,
    CENTERING_NOTE,
    KNN_METRICS,
    ReconstructionJob,
    create_alpha_claims,
    create_method_jobs,
    format_alpha_method,
)
from unalike.systems import dense_autoencoder

_ISOLET, _MADELON = DatasetSpec("isolet", 6238), DatasetSpec("madelon", 2000)
_WLD_METHOD = "WLD direct"
#: The code size of each setting that Figure 3.6 adds to the default of 10 units.
_SWEEP_CODE_SIZES = {f"ISOLET, {code_size} units": code_size for code_size in (5, 20)}
_SWEEP_ALPHA = 0.01
_SWEEP_METHOD = format_alpha_method(_SWEEP_ALPHA)


def _create_job(dataset: DatasetSpec, code_size: int, epochs: int) -> ReconstructionJob:
    network = Factory(dense_autoencoder, code=code_size, hidden=(64, 64), bottleneck="leaky-relu", output="sigmoid")
    schedule = create_adam_schedule(epochs=epochs, batch_size=32, learning_rate=1e-2)
    return ReconstructionJob(dataset, network, schedule, code_size, is_stacked=True)


def _create_setting_jobs(
    dataset: DatasetSpec, *, code_size: int, epochs: int, **wld_variants: Method
) -> dict[str, ReconstructionJob]:
    extra_methods = {
        _WLD_METHOD: create_wld_method("direct"),
        **wld_variants,
        "squared covariances": Method(Factory(penalties.AECovariance), 0.01),
        ATTACH_METHOD: ATTACHED_LOGDET,
    }
    return create_method_jobs(_create_job(dataset, code_size, epochs), ALPHAS, extra_methods)


def _create_job_grid(epochs: int) -> dict[str, dict[str, ReconstructionJob]]:
    madelon_jobs, isolet_jobs = (
        _create_setting_jobs(dataset, code_size=10, epochs=epochs) for dataset in (_MADELON, _ISOLET)
    )
    for method in (BASELINE_METHOD, _SWEEP_METHOD, ATTACH_METHOD):
        isolet_jobs[method] = replace(isolet_jobs[method], plot_codes=True)
    sweep_jobs = {
        setting: create_method_jobs(_create_job(_ISOLET, code_size, epochs), [_SWEEP_ALPHA], {})
        for setting, code_size in _SWEEP_CODE_SIZES.items()
    }
    return {"Madelon": madelon_jobs, "ISOLET": isolet_jobs} | sweep_jobs


#: The RMSE, 3-NN accuracy and 5-NN accuracy of the baseline and of each alpha. The accuracies end with that of WLD.
_PUBLISHED_SCORES = {
    "Madelon": (
        (0.14027, 0.14022, 0.14024, 0.14022, 0.14005),
        (69.33, 72.51, 73.52, 72.65, 73.82, 70.83),
        (71.32, 74.08, 74.53, 74.50, 74.78, 72.45),
    ),
    "ISOLET": (
        (0.13143, 0.12993, 0.13081, 0.13101, 0.13135),
        (76.32, 78.35, 78.18, 78.96, 77.34, 78.22),
        (77.70, 79.82, 79.43, 79.83, 79.29, 79.73),
    ),
    "P53": (
        (0.02777, 0.02717, 0.02689, 0.02709, 0.02694),
        (56.42, 57.88, 56.17, 57.22, 56.83, 56.29),
        (54.99, 56.18, 55.39, 55.65, 55.92, 54.86),
    ),
}


def _create_claims(setting: str) -> list[Claim]:
    rmse_values, *accuracy_rows = _PUBLISHED_SCORES[setting]
    claims = create_alpha_claims("Publication IV's Table 2", setting, "RMSE", ALPHAS, rmse_values)
    for metric, (*accuracies, wld_accuracy) in zip(KNN_METRICS.values(), accuracy_rows, strict=True):
        claims += create_alpha_claims("Table 3.10", setting, metric, ALPHAS, accuracies)
        claims += create_table_claims(
            "Publication IV's Table 3", metric, [BASELINE_METHOD, _WLD_METHOD], {setting: (accuracies[0], wld_accuracy)}
        )
    return claims


def _create_baselines(setting: str, random_guess_accuracy: float | None) -> list[Baseline]:
    rmse_values, accuracies, _ = _PUBLISHED_SCORES[setting]
    return [
        Baseline(setting, "RMSE", rmse_values[0]),
        Baseline(setting, KNN_METRICS[3], accuracies[0], is_error=False, random_guess_score=random_guess_accuracy),
    ]


def _create_plots(measurements: Measurements) -> list[Plot]:
    scores_by_code_size = {
        jobs[BASELINE_METHOD].code_size: measurements.scores[setting]
        for setting, jobs in measurements.jobs.items()
        if jobs[BASELINE_METHOD].dataset == _ISOLET
    }
    code_sizes = sorted(scores_by_code_size)
    accuracy_curves = {
        method: (code_sizes, [np.mean(scores_by_code_size[size][method][KNN_METRICS[3]]) for size in code_sizes])
        for method in (BASELINE_METHOD, _SWEEP_METHOD, "PCA")
    }
    tsne_panels = {
        method: {"": points} for method, points in measurements.compute_mean_arrays("tsne")["ISOLET"].items()
    }
    return [
        Plot("code-size", "Figure 3.6", "lines", {"ISOLET": accuracy_curves}, "units in the code", KNN_METRICS[3]),
        Plot("codes", "Publication IV's Figure 2: t-SNE of the ISOLET codes", "class_scatter", tsne_panels),
    ]


_ISOLET_RANDOM_GUESS_ACCURACY = 100 / 26
_SCALING_NOTE = f"Columns are min-max scaled to [0, 1]. {CENTERING_NOTE}"
_ASSUMPTIONS_NOTE = (
    "The paper does not state the WLD weights, which are 0.001 here. Madelon's test set is its 600 public validation "
    "rows."
)
TABLES_EXPERIMENT = Experiment(
    "autoencoder-tables",
    "A covariance penalty improves an autoencoder's code",
    "Table 3.10, Figure 3.6, Publication IV's Tables 2 and 3 and Figure 2",
    Design(
        _create_job_grid(epochs=50),
        f"{_SCALING_NOTE} {_ASSUMPTIONS_NOTE} The paper does not list the code sizes of Figure 3.6.",
        seed_count=10,
    ),
    [
        *_create_claims("Madelon"),
        *_create_claims("ISOLET"),
        *(Claim("Figure 3.6", setting, KNN_METRICS[3], _SWEEP_METHOD, direction=1) for setting in _SWEEP_CODE_SIZES),
    ],
    [
        *_create_baselines("Madelon", random_guess_accuracy=50),
        *_create_baselines("ISOLET", _ISOLET_RANDOM_GUESS_ACCURACY),
        *(
            Baseline(
                setting,
                KNN_METRICS[3],
                60,
                is_published=False,
                is_error=False,
                random_guess_score=_ISOLET_RANDOM_GUESS_ACCURACY,
            )
            for setting in _SWEEP_CODE_SIZES
        ),
    ],
    cpu_design=Design(
        _create_job_grid(epochs=10),
        f"There are 10 epochs instead of 50, and 3 seeds. {_SCALING_NOTE} {_ASSUMPTIONS_NOTE}",
    ),
    smoke_settings=["ISOLET"],
    create_plots=_create_plots,
)

# The printed determinant branches on its value, which `torch.vmap` does not support, so "WLD det" uses the default
# form: the determinant's n-th root, for n units.
_DETERMINANT_METHODS = {
    "WLD det": Method(Factory(penalties.WLDLoss, "det"), 1.0),
    "WLD logdet": create_wld_method("logdet"),
}
P53_EXPERIMENT = Experiment(
    "autoencoder-p53",
    "A covariance penalty improves the code of the P53 mutants",
    "Table 3.10, Publication IV's Tables 2 and 3",
    Design(
        {"P53": _create_setting_jobs(DatasetSpec("p53", 21_811), code_size=50, epochs=50, **_DETERMINANT_METHODS)},
        "The split is a random one of the rows without missing values, not the paper's. Accuracy is not "
        f"class-balanced, although one class is rare. {_SCALING_NOTE}",
        seed_count=10,
    ),
    _create_claims("P53"),
    _create_baselines("P53", random_guess_accuracy=None),
    requirements="the P53 table",
)
