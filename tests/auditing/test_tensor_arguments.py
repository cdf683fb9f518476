"""Tests of labels, predictions, groups and scores that are tensors which NumPy cannot convert directly."""

import numpy as np
import pytest
import torch

import unalike


class AcceleratorTensor(torch.Tensor):
    """A tensor that, like one on a GPU, converts to an array only after `cpu()`."""

    def __array__(self, *_args, **_kwargs):
        raise TypeError("Use Tensor.cpu() to copy the tensor to host memory first.")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def move_to_accelerator(tensor):
    return tensor.cuda() if torch.cuda.is_available() else tensor.as_subclass(AcceleratorTensor)


@pytest.mark.parametrize("convert", [move_to_accelerator, lambda tensor: list(move_to_accelerator(tensor))])
def test_audit_converts_tensors_on_another_device(convert):
    logits, labels = torch.randn(60, 3).bfloat16().requires_grad_(), torch.arange(60) % 3
    arguments = (logits, labels, torch.arange(60) % 2, torch.arange(60) // 5)
    actual = unalike.audit(None, test=[convert(tensor) for tensor in arguments])
    expected = unalike.audit(None, test=[tensor.detach().float().numpy() for tensor in arguments])
    np.testing.assert_allclose(actual.table.to_numpy(float), expected.table.to_numpy(float))
    assert "12 subjects" in " ".join(actual.notes)


def test_compare_runs_converts_tensors_on_another_device():
    runs = dict.fromkeys(("plain", "other"), lambda _: list(move_to_accelerator(torch.arange(6.0))))
    result = unalike.compare_runs(runs, seeds=2, subjects=move_to_accelerator(torch.arange(6) // 2))
    np.testing.assert_array_equal(result.scores["other"], [np.arange(6)] * 2)


@pytest.mark.parametrize("options", [{"runs": 10}, {"draws": 2}, {"subjects": [0, 1]}])
def test_audit_rejects_options_without_effect(options):
    with pytest.raises(unalike.InputError, match=next(iter(options))):
        unalike.audit(None, test=([0, 1], [0, 1]), **options)
