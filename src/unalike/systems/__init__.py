"""Provide the papers' autoencoders, classifiers and energy-based models, for custom networks and data."""

from unalike.systems.augmentation import Jitter
from unalike.systems.autoencoders import Autoencoder, conv_autoencoder, dense_autoencoder, reconstruction_scores
from unalike.systems.classifiers import Classifier, pooled_cnn
from unalike.systems.fitting import fit, fit_together
from unalike.systems.generation import EnergyGenerator, Langevin, image_generator
from unalike.systems.incremental import IncrementalClassifier, class_stream
from unalike.systems.regression import EnergyRegressor
from unalike.systems.representations import BetaVAE, InfoGAN, SupervisedContrastive, classify_codes
from unalike.systems.system import System
from unalike.training.schedule import Schedule

__all__ = [
    "Autoencoder",
    "BetaVAE",
    "Classifier",
    "EnergyGenerator",
    "EnergyRegressor",
    "IncrementalClassifier",
    "InfoGAN",
    "Jitter",
    "Langevin",
    "Schedule",
    "SupervisedContrastive",
    "System",
    "class_stream",
    "classify_codes",
    "conv_autoencoder",
    "dense_autoencoder",
    "fit",
    "fit_together",
    "image_generator",
    "pooled_cnn",
    "reconstruction_scores",
]
