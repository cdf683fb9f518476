"""Shortcuts that build datasets for tests."""

from unalike.data import sources
from unalike.data.arrays import build_from_arrays
from unalike.data.dataset import DataRequest
from unalike.data.targets import build_dataset


def load_data(*arguments, **options):
    return sources.load_dataset(DataRequest(*arguments, **options))


def create_classification_dataset(*splits):
    return build_dataset(build_from_arrays("data", list(splits)), "data", "classification")
