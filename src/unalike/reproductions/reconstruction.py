"""Define the jobs that train an autoencoder, and the methods that Publication IV compares."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn.decomposition import PCA
from torch import Tensor, nn

from unalike import functional, penalties
from unalike.jobs.tuning import FIRST_FINAL_SEED
from unalike.reproductions.experiment import Claim, create_table_claims
from unalike.reproductions.figures import compute_tsne_points
from unalike.reproductions.jobs import ExperimentContext, RunMetrics, TrainingJob
from unalike.reproductions.methods import BASELINE_METHOD, NO_PENALTY, Factory, Method
from unalike.reproductions.networks import InputNormalization
from unalike.seeding import use_seed
from unalike.systems import Autoencoder

_PLOTTED_IMAGE_COUNT = 10
#: The penalty weights of Publication IV.
ALPHAS = (0.1, 0.05, 0.01, 0.005)
CENTERING_NOTE = "The encoder subtracts the training mean, and the squared error is averaged over all values."
#: The metric name for each number of neighbors.
KNN_METRICS = {3: "3-NN accuracy, %", 5: "5-NN accuracy, %"}


@dataclass(frozen=True)
class ReconstructionJob(TrainingJob):
    """A job that trains an autoencoder and measures its reconstruction error and, for tables, its k-NN accuracy.

    Args:
        code_size: The number of units in the code.
        plot_codes: Whether to return a t-SNE embedding of the test codes of a table.
        is_stacked: Whether all seeds train as one stacked model.
    """

    code_size: int
    plot_codes: bool = False
    is_stacked: bool = False

    def train_autoencoders(self, context: ExperimentContext, seeds: Sequence[int]) -> list[tuple[Autoencoder, bool]]:
        """Return each seed's autoencoder and whether it diverged. With a validation split, the best epoch is kept."""
        splits = context.get_splits(self.dataset)
        systems = [context.build_model(self.network, seed, splits.row_shape) for seed in seeds]
        value_range = 255 if len(splits.row_shape) > 1 else 1
        mean = torch.from_numpy(splits.train.x.mean(0, dtype=float) / value_range).float()
        if isinstance(systems[0].encoder[0], nn.Conv2d):
            mean = mean.mean()  # A convolutional decoder cannot add a per-pixel mean back.
        for system in systems:
            # At the paper's learning rate of 0.01, all-positive inputs soon leave the first layer's ReLUs dead.
            system.encoder.insert(0, InputNormalization(mean=mean, std=torch.ones(())).to(context.device))

        def compute_validation_score(system: Autoencoder) -> float:
            return -float(system.each(lambda x: system.loss(x).expand(len(x)), splits.validation.x).mean())

        options = {"validate": compute_validation_score} if self.dataset.validation_count else {}
        histories = context.fit_systems(systems, [splits.train.x], seeds, self.schedule, self.method, **options)
        return [(system, history.diverged) for system, history in zip(systems, histories, strict=True)]

    def run_seeds(self, context: ExperimentContext, seeds: Sequence[int]) -> list[RunMetrics]:
        splits, metrics_per_seed = context.get_splits(self.dataset), []
        for seed, (system, has_diverged) in zip(seeds, self.train_autoencoders(context, seeds), strict=True):
            metrics: RunMetrics = {name.upper(): value for name, value in system.scores(splits.test.x).items()}
            if len(splits.row_shape) == 1:
                for neighbor_count, metric in KNN_METRICS.items():
                    metrics[metric] = 100 * system.neighbour_accuracy(*splits.train, *splits.test, neighbor_count)
                if self.plot_codes and seed == FIRST_FINAL_SEED:
                    metrics["tsne"] = compute_tsne_points(system.encode(splits.test.x), splits.test.y)
            elif seed == FIRST_FINAL_SEED:
                images = splits.test.x[:_PLOTTED_IMAGE_COUNT]
                with use_seed(0):
                    noisy_images = system.each(system.corrupted, images)
                metrics |= {"original": images / 255, "input": noisy_images, "output": system.reconstruct(noisy_images)}
            metrics_per_seed.append(metrics | {"diverged": has_diverged})
        return metrics_per_seed


@dataclass(frozen=True)
class PCAJob(ReconstructionJob):
    """A control that replaces the network with PCA, the optimal linear autoencoder with `code_size` units."""

    def train_autoencoders(self, context: ExperimentContext, seeds: Sequence[int]) -> list[tuple[Autoencoder, bool]]:
        splits, noise = context.get_splits(self.dataset), self.network.keywords.get("noise", 0.0)
        x = splits.train.x.reshape(len(splits.train.x), -1) / np.float32(255 if len(splits.row_shape) > 1 else 1)
        pca = PCA(min(self.code_size, len(x)), random_state=0).fit(x)
        components, mean = torch.from_numpy(pca.components_).float(), torch.from_numpy(pca.mean_).float()
        projection, inverse_projection = nn.Linear(*components.shape[::-1]), nn.Linear(*components.shape)
        projection.load_state_dict({"weight": components, "bias": -components @ mean})
        inverse_projection.load_state_dict({"weight": components.T, "bias": mean})
        encoder = nn.Sequential(nn.Flatten(), projection)
        decoder = nn.Sequential(inverse_projection, nn.Unflatten(1, splits.row_shape))
        return [(Autoencoder(encoder, decoder, noise), False)] * len(seeds)


def _create_correlation_penalty() -> Callable[[Tensor], Tensor]:
    def sum_correlations(codes: Tensor) -> Tensor:
        return functional.ae_covariance(codes * (codes.var(0, correction=0) + 1e-6).rsqrt(), as_printed=True)

    return sum_correlations


#: Equation 3.12 as printed and two bounded interpretations of it, by the suffix of their method names.
_PENALTIES_BY_SUFFIX = {
    "": Factory(penalties.AECovariance, as_printed=True),
    ", correlation": Factory(_create_correlation_penalty),
    ", squared correlation": Factory(penalties.SquaredCorrelation),
}


def format_alpha_method(alpha: float, suffix: str = "") -> str:
    """Return the method name of the penalty with weight `alpha`, under the interpretation that `suffix` names."""
    return f"alpha {alpha:g}{suffix}"


def create_alpha_claims(
    source: str, setting: str, metric: str, alphas: Sequence[float], published_values: Sequence[float]
) -> list[Claim]:
    """Return the claims of each interpretation. `published_values` has the baseline's value, then one per alpha."""
    claims = []
    for suffix in _PENALTIES_BY_SUFFIX:
        methods = [BASELINE_METHOD, *(format_alpha_method(alpha, suffix) for alpha in alphas)]
        claims += create_table_claims(source, metric, methods, {setting: published_values})
    return claims


def create_method_jobs(
    job: ReconstructionJob, alphas: Sequence[float], extra_methods: Mapping[str, Method]
) -> dict[str, ReconstructionJob]:
    """Return a copy of `job` for the baseline, each interpretation at each of `alphas`, `extra_methods`, and PCA."""
    methods = {BASELINE_METHOD: NO_PENALTY}
    for suffix, penalty in _PENALTIES_BY_SUFFIX.items():
        methods |= {format_alpha_method(alpha, suffix): Method(penalty, alpha) for alpha in alphas}
    jobs = {name: replace(job, method=method) for name, method in {**methods, **extra_methods}.items()}
    return jobs | {"PCA": PCAJob(**vars(job))}
