"""Index all experiments by name."""

from unalike.reproductions.experiment import Experiment
from unalike.reproductions.experiments import (
    autoencoder_images,
    autoencoder_tables,
    bound,
    class_bounds,
    diversity,
    energy_images,
    energy_regression,
    ldm_backbone,
    ldm_representation,
    overhead,
    pooling,
    wld,
)

_MODULES = [bound, diversity, wld, pooling, autoencoder_tables, autoencoder_images]
_MODULES += [energy_regression, energy_images, class_bounds, ldm_representation, ldm_backbone, overhead]
EXPERIMENTS = {
    experiment.name: experiment
    for module in _MODULES
    for experiment in vars(module).values()
    if isinstance(experiment, Experiment)
}
