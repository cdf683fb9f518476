import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from unalike import devices
from unalike.data.preprocessing import MatrixInputs
from unalike.models import networks as networks
from unalike.systems.inputs import create_tensor_sources
from unalike.training.perceptrons import StackedPerceptronLoss
from unalike.training.schedule import Schedule
from unalike.training.stack import ModelStack
from unalike.training.supervised import fit_networks
from unalike.training.supervised_run import Regularizers, SupervisedRun


class RejectFloat64(TorchFunctionMode):
    """A mode in which the meta device rejects float64, as MPS does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64:
            raise TypeError("no float64")
        return result


def test_float64_inputs_are_cast_before_moving_to_the_device():
    x, y, model = np.ones((4, 3)), np.ones((4, 1)), networks.build_mlp([3], 1, hidden_widths=[4]).to("meta")
    training_run = SupervisedRun(
        model, np.arange(4), Schedule(1, 4), 0, inputs=MatrixInputs(x), targets=y, regularizers=Regularizers()
    )
    with RejectFloat64():
        with pytest.raises(TypeError, match="no float64"):
            torch.from_numpy(x).to("meta")
        batches = [source[training_run.row_indices] for source in create_tensor_sources(model, x, y)]
        batches.append(StackedPerceptronLoss([training_run], ModelStack([model]))(training_run.row_indices))
    assert {(batch.device.type, batch.dtype) for batch in batches} == {("meta", torch.float32)}


@pytest.mark.parametrize(("affected_devices", "expected"), [(("cpu",), True), (("mps",), False)])
def test_batch_norm_inputs_are_contiguous_only_on_affected_devices(monkeypatch, affected_devices, expected):
    monkeypatch.setattr(devices, "_DEVICES_WITH_BATCH_NORM_BUG", affected_devices)
    model, row_indices, contiguity_flags = networks.build_cnn((3, 8, 8), 2), np.arange(4), []
    (norm,) = (module for module in model.modules() if isinstance(module, nn.BatchNorm2d))
    norm.register_forward_hook(lambda _, inputs, output: contiguity_flags.append(inputs[0].is_contiguous()))
    inputs = MatrixInputs(torch.rand(4, 3, 8, 8).numpy())
    fit_networks(
        [
            SupervisedRun(
                model,
                row_indices,
                Schedule(2, 4),
                0,
                inputs=inputs,
                targets=row_indices % 2,
                regularizers=Regularizers(),
            )
        ]
    )
    assert contiguity_flags == [expected] * 2
    assert not norm._forward_pre_hooks
