"""Neural network layers from the feature diversity papers."""

from unalike.nn.bag_of_features import BagOfFeatures

__all__ = ["BagOfFeatures"]
