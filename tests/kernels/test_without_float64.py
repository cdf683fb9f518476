"""Tests on an emulated device that does not support float64, like Apple's MPS."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.references import compute_relative_error, compute_value_and_grad
from unalike import functional, generalization
from unalike.nn import BagOfFeatures
from unalike.penalties import LDM, LDMCritics
from unalike.regularization.gradient_regularizer import GradientRegularizer


class EmulatedDeviceTensor(torch.Tensor):
    """Wraps a CPU tensor and reports the meta device, the only non-CPU device that is always available."""

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The emulated device does not support float64.")
        tensor = cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device="meta")
        tensor.cpu_tensor = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("An EmulatedDeviceTensor was used outside DeviceEmulationMode.")


class DeviceEmulationMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_on_device = any(isinstance(leaf, EmulatedDeviceTensor) for leaf in tree_leaves(args))
        if kwargs.get("device") is not None:
            is_on_device, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        cpu_args, cpu_kwargs = tree_map_only(EmulatedDeviceTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs))
        result = function(*cpu_args, **cpu_kwargs)
        return tree_map_only(torch.Tensor, EmulatedDeviceTensor, result) if is_on_device else result


LABELS = np.arange(24.0) % 3  # NumPy's floats are float64.
CASES = {
    "low shrinkage": lambda h: functional.ldm(h, LABELS, shrinkage=1e-3),
    "float64 labels": lambda h: functional.ldm(h, LABELS),
    "small eps": lambda h: functional.wld_logdet(h, eps=1e-9),
    "probes": lambda h: functional.ldm_probe(h, LABELS),
    "shuffling": lambda h: functional.shuffled(h, LABELS, torch.Generator().manual_seed(0)),
    "regularized gradient": lambda h: GradientRegularizer(LDM(), 0.3, 64, False)(
        h.cos(), h, torch.from_numpy(LABELS), None
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_match_cpu(case):
    h = torch.randn(24, 5)
    with DeviceEmulationMode():
        actual = CASES[case](h.to("meta"))
    assert compute_relative_error(actual.cpu_tensor, CASES[case](h)) < 1e-4


def test_energy_bound_from_features_matches_cpu():
    def compute_bound(h):
        return generalization.energy_bound_from_features("classification", h, torch.ones(5), complexity=0.1).value

    h = torch.randn(24, 5)
    with DeviceEmulationMode():
        actual = compute_bound(h.to("meta"))
    assert actual == compute_bound(h)


def test_codebook_initialization_matches_cpu():
    x, layers = torch.randn(2, 12, 5), [BagOfFeatures(5, 3) for _ in range(2)]
    with DeviceEmulationMode(), torch.no_grad():
        actual = layers[0].to("meta")(x.to("meta"))
    assert compute_relative_error(actual.cpu_tensor, layers[1](x)) < 1e-5


def test_critics_create_no_float64_tensors():
    """The critics are tested on the CPU, because the emulated device has no random number generator."""

    class RejectFloat64Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    critics, h = LDMCritics(3, (8,)), torch.randn(24, 5)
    with RejectFloat64Mode():
        _, grad = compute_value_and_grad(lambda h: critics(h, torch.arange(24) % 3), h)
    assert grad.any()
