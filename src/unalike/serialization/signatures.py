"""Describe a model's input tensors as JSON-compatible data, and generate example inputs from that description."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.batching.outputs import extract_named_outputs

#: One entry per input tensor, with these keys: "name", "dtype" and "shape"; "vary", the sample axis followed by a token
#: sequence's length axis, or no axes if the inputs have no common sample count; "limit", the exclusive upper bound of
#: an integer tensor's values; "place", the index of the positional argument, or None for a keyword argument; and
#: "in_mapping", whether that argument is a mapping that holds the tensor.
InputSignature = list[dict[str, Any]]


def _describe_input(
    name: str, tensor: Tensor, batch: Batch, argument_index: int | None, in_mapping: bool
) -> dict[str, Any]:
    is_sequence = tensor.ndim == 2 and (not tensor.is_floating_point() or name.endswith("mask"))
    return {
        "name": name,
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "vary": [0, 1] if is_sequence else [batch.get_sample_axis(name, tensor)],
        "limit": None if tensor.is_floating_point() else int(tensor.max()) + 1,
        "place": argument_index,
        "in_mapping": in_mapping,
    }


def infer_input_signature(batch: Batch) -> InputSignature | None:
    """Return the signature of the inputs in `batch`, or None unless all are dense tensors."""
    if batch.forward is not None or any(
        not isinstance(x, Tensor) or x.layout != torch.strided for _, x in batch.inputs
    ):
        return None
    generated_names = [f"input_{index}" for index in range(len(batch.parameter_names), len(batch.args))]
    positional_arguments = zip(
        [*batch.parameter_names, *generated_names], batch.args, range(len(batch.args)), strict=False
    )
    keyword_arguments = ((name, value, None) for name, value in batch.kwargs.items())
    signature = []
    for name, value, argument_index in [*positional_arguments, *keyword_arguments]:
        if isinstance(value, Tensor) and value.ndim:
            signature.append(_describe_input(name, value, batch, argument_index, in_mapping=False))
        elif isinstance(value, Mapping) and argument_index is not None:
            signature += [
                _describe_input(key, tensor, batch, argument_index, in_mapping=True)
                for key, tensor in value.items()
                if isinstance(tensor, Tensor)
            ]
        elif value is not None:
            return None
    if len(signature) != len(batch.inputs):  # A mapping contains nested tensors.
        return None
    return signature if batch.is_splittable() else [entry | {"vary": []} for entry in signature]


def create_random_inputs(signature: InputSignature, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
    """Return one seeded random tensor for each entry of `signature`, with the corresponding shape in `shapes`.

    Masks mark the last quarter of the last sequence as padding.
    """
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for entry, shape in zip(signature, shapes, strict=True):
        if entry["name"].endswith("mask") and len(shape) == 2:
            is_token = torch.ones(shape, dtype=torch.bool)
            is_token[-1, max(1, 3 * shape[1] // 4) :] = False
            values = ~is_token if entry["name"].endswith("padding_mask") else is_token
        elif entry["limit"] is None:
            values = torch.randn(shape, generator=generator)
        else:
            values = torch.randint(entry["limit"], shape, generator=generator)
        tensors.append(values.to(getattr(torch, entry["dtype"])))
    return tuple(tensors)


class FlatInputWrapper(nn.Module):
    """A wrapper that accepts the tensors of `signature` as positional arguments, and returns the outputs by name."""

    def __init__(self, network: nn.Module, signature: InputSignature) -> None:
        super().__init__()
        self.network, self.signature = network, signature

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        return extract_named_outputs(self.run_network(tensors))

    def run_network(self, tensors: Sequence[Tensor]) -> Any:
        """Return the network's own return value for `tensors`, which are in the order of `signature`."""
        args_by_index: dict[int, Any] = {}
        kwargs = {}
        for entry, tensor in zip(self.signature, tensors, strict=True):
            if entry["place"] is None:
                kwargs[entry["name"]] = tensor
            elif entry["in_mapping"]:
                args_by_index.setdefault(entry["place"], {})[entry["name"]] = tensor
            else:
                args_by_index[entry["place"]] = tensor
        args = [args_by_index.get(index) for index in range(max(args_by_index, default=-1) + 1)]
        return self.network(*args, **kwargs)
