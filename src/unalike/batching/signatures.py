"""Use the signature of a model's `forward` to divide the fields of a batch into inputs and labels."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from unalike.batching.nested import find_arrays, is_array, is_text_column, is_tuple_or_list
from unalike.errors import InputError, format_names
from unalike.tracing.hook_points import unwrap_model

CALLBACK_HINT = "Specify the inputs with forward=lambda model, batch: ... and the labels with labels=lambda batch: ..."

_UNAMBIGUOUS_LABEL_NAMES = ("labels", "label", "label_ids", "targets", "target")
# "y" names a second input as often as it names the labels.
_LABEL_NAMES = (*_UNAMBIGUOUS_LABEL_NAMES, "y")
# A Transformers model also returns a loss if it receives an argument with one of these suffixes.
_TARGET_SUFFIXES = ("_label", "_labels", "start_positions", "end_positions")


@dataclass
class BatchBinding:
    """One assignment of the fields of a batch to the model's parameters and the labels."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Any = None
    #: Messages for the user about this binding, such as the fields that it omits.
    notes: tuple[str, ...] = ()


def _describe_unused_fields(names: Sequence[str]) -> tuple[str, ...]:
    return (f"These batch fields were not passed to the model: {format_names(names)}.",) if names else ()


def _has_one_value_per_sample(value: Any) -> bool:
    return not is_array(value) or np.shape(value)[1:] in ((), (1,))


def _is_position_mask(value: Any, first_input: Any) -> bool:
    """Return whether `value` is a binary matrix with one element for each position of `first_input`."""
    if not (is_array(value) and is_array(first_input)) or np.ndim(value) != 2:
        return False
    return sorted(np.shape(value)) == sorted(np.shape(first_input)[:2]) and bool(((value == 0) | (value == 1)).all())


def _has_padding_pattern(mask: Any) -> bool:
    """Return whether each row of `mask` changes its value at most once, unlike typical binary token labels."""
    mask = torch.as_tensor(mask)
    return bool(((mask[:, 1:] != mask[:, :-1]).sum(1) <= 1).all())


class ForwardSignature:
    """The parameters of the `forward` method of `model`, inside any compilation, data-parallel or PEFT wrapper."""

    def __init__(self, model: nn.Module) -> None:
        model = unwrap_model(model)
        base_model: Any = getattr(model, "get_base_model", lambda: model)()  # PEFT's wrapper forwards its arguments.
        parameters = inspect.signature(base_model.forward).parameters.values()
        variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        named_parameters = [parameter for parameter in parameters if parameter.kind not in variadic_kinds]
        self.model_name = type(model).__name__
        self.parameter_names = [parameter.name for parameter in named_parameters]
        self.required_names = [parameter.name for parameter in named_parameters if parameter.default is parameter.empty]
        #: The number of leading fields that must be inputs. It is 1 for Transformers models, which require none.
        self.min_input_count = max(1, len(self.required_names))
        #: The remaining parameters that can accept a tensor. Those with a default other than None cannot.
        self.optional_names = [
            parameter.name
            for parameter in named_parameters[self.min_input_count :]
            if parameter.default is None and parameter.name not in _LABEL_NAMES
        ]
        self.has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.has_var_positional = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        annotation = str(named_parameters[0].annotation).lower().removeprefix("typing.") if named_parameters else ""
        self.accepts_list = annotation.startswith(("list[", "sequence[", "collections.abc.sequence["))

    def find_bindings(self, batch: Any, get_labels: Callable[[Any], Any] | None) -> list[BatchBinding]:
        """Return the candidate bindings of `batch`, most likely first. `get_labels` is the user's label function."""
        if isinstance(batch, Mapping):
            return self._bind_mapping(batch, None)
        if is_text_column(batch) or is_array(batch):
            return [BatchBinding((batch,))]
        if not is_tuple_or_list(batch):
            return [self._bind_object(batch)]
        if not batch:
            raise InputError(f"data contains a batch that is an empty {type(batch).__name__}.")
        if hasattr(batch, "_asdict"):
            fields_by_name = batch._asdict()
            if self.parameter_names and {self.parameter_names[0], *self.required_names} <= set(fields_by_name):
                return self._bind_mapping(fields_by_name, None)
        if isinstance(batch[0], Mapping) and len(batch) <= 2 and self.min_input_count == 1:
            return self._bind_mapping(batch[0], batch[1] if len(batch) == 2 else None)
        if isinstance(batch[0], Mapping) and len(batch) == 2 and set(self.required_names) <= set(batch[0]):
            return self._bind_mapping(*batch)
        can_be_single_argument = self.min_input_count == 1 and (
            hasattr(batch, "_fields") or self.parameter_names[:1] == ["batch"]
        )
        object_bindings = [self._bind_object(batch)] if can_be_single_argument else []
        try:
            sequence_binding = self._bind_sequence(list(batch), None if get_labels is None else get_labels(batch))
        except InputError:
            if not object_bindings:
                raise
            return object_bindings
        return [*object_bindings, sequence_binding]

    def _bind_object(self, batch: Any) -> BatchBinding:
        """Bind an object such as a graph as one argument, or by attribute for a model like `forward(x, edge_index)`."""
        labels = next((value for name in _LABEL_NAMES if (value := getattr(batch, name, None)) is not None), None)
        if self.min_input_count > 1 and all(hasattr(batch, name) for name in self.required_names):
            attributes = {name: getattr(batch, name, None) for name in self.required_names + self.optional_names}
            return BatchBinding((), {name: value for name, value in attributes.items() if value is not None}, labels)
        return BatchBinding((batch,), labels=labels)

    def _bind_mapping(self, batch: Mapping[str, Any], labels: Any) -> list[BatchBinding]:
        """Return the bindings of `batch` as keyword arguments, as one mapping argument, and as its only array."""
        label_key = next((key for key in _LABEL_NAMES if key in batch), None)
        if label_key == "y" and "y" in self.parameter_names:
            label_key = None
        labels = labels if label_key is None else batch[label_key]
        inputs = {key: value for key, value in batch.items() if key != label_key or key in self.required_names}

        def is_accepted_keyword(key: str) -> bool:
            if str(key).endswith(_TARGET_SUFFIXES) or key in _UNAMBIGUOUS_LABEL_NAMES:
                return key in self.required_names
            return key in self.parameter_names or (self.has_var_keyword and not is_text_column(inputs[key]))

        def bind_keys(keys: list[str], args: tuple[Any, ...] = ()) -> BatchBinding:
            kwargs = {} if args else {key: inputs[key] for key in keys}
            notes = _describe_unused_fields([key for key in inputs if key not in keys])
            return BatchBinding(args, kwargs, labels, notes)

        accepted_keys = [key for key in inputs if is_accepted_keyword(key)]
        can_bind_keywords = accepted_keys and set(self.required_names) <= set(accepted_keys)
        keyword_bindings = [bind_keys(accepted_keys)] if can_bind_keywords else []
        if self.min_input_count > 1 and not keyword_bindings:
            missing_names = [name for name in self.required_names if name not in batch]
            raise InputError(
                f"{self.model_name}.forward requires {format_names(missing_names)}, but a batch has the keys "
                f"{format_names(batch)}. {CALLBACK_HINT}"
            )
        matches_parameter = any(key in self.parameter_names for key in accepted_keys)
        is_unambiguous = matches_parameter and (len(self.parameter_names) > 1 or len(accepted_keys) == len(inputs))
        if keyword_bindings and is_unambiguous:
            return keyword_bindings
        # The mapping includes its labels only if the model fails on the mapping without them.
        mapping_bindings = [BatchBinding((inputs,), labels=labels)]
        if len(inputs) < len(batch) or type(batch) is not dict:
            mapping_bindings.append(BatchBinding((batch,), labels=labels))
        numeric_keys = [key for key in inputs if find_arrays(inputs[key]) and not is_text_column(inputs[key])]
        array_bindings = [bind_keys(numeric_keys, (inputs[numeric_keys[0]],))] if len(numeric_keys) == 1 else []
        if self.required_names:
            return mapping_bindings + keyword_bindings + array_bindings
        return keyword_bindings + array_bindings + mapping_bindings

    def _bind_sequence(self, values: list[Any], explicit_labels: Any) -> BatchBinding:
        """Bind the `values` of a tuple or list by position. `explicit_labels` is the result of the label function."""
        input_count = self.min_input_count
        has_nested_inputs = (
            input_count > 1 and is_tuple_or_list(values[0]) and self.required_names[1] not in _LABEL_NAMES
        )
        if has_nested_inputs and len(values) <= 2 and len(values[0]) >= input_count:  # The batch is ((a, b), y).
            values = [*values[0], *values[1:]]
        if len(values) < input_count:
            raise InputError(
                f"{self.model_name}.forward requires {format_names(self.required_names)}, but a batch has "
                f"{len(values)} fields. {CALLBACK_HINT}"
            )
        if explicit_labels is not None and len(values) > input_count:
            values = [value for value in values if value is not explicit_labels]
        binding = BatchBinding(tuple(values[:input_count]), labels=explicit_labels)
        for name, value in zip(self.required_names[1:], values[1:], strict=False):
            if name in _UNAMBIGUOUS_LABEL_NAMES:
                binding.labels = value
        for index in range(input_count, len(values)):
            is_last = index == len(values) - 1
            unbound_names = [name for name in self.optional_names if name not in binding.kwargs]
            may_be_labels = is_last and explicit_labels is None
            if parameter_name := self._match_optional_parameter(values[index], values[0], unbound_names, may_be_labels):
                binding.kwargs[parameter_name] = values[index]
            elif explicit_labels is not None and not (unbound_names or self.has_var_positional):
                binding.notes += _describe_unused_fields([f"field {index + 1}"])
            elif is_last and self._can_be_labels(values[index], values[0], unbound_names):
                binding.labels = values[index]
                if unbound_names and not any("mask" in name for name in unbound_names):
                    binding.notes += (
                        f"The last field of each batch was used as the labels, not as {unbound_names[0]!r}.",
                    )
            else:
                raise InputError(
                    f"Cannot determine whether field {index + 1} of {len(values)} in a batch is an input of "
                    f"{self.model_name}({', '.join(self.parameter_names[:4])}), the labels, or neither. {CALLBACK_HINT}"
                )
        return binding

    def _match_optional_parameter(
        self, value: Any, first_input: Any, unbound_names: list[str], may_be_labels: bool
    ) -> str | None:
        """Return the parameter in `unbound_names` that `value` unambiguously corresponds to, or None."""
        mask_names = [name for name in unbound_names if "mask" in name]
        if mask_names and _is_position_mask(value, first_input) and len(unbound_names) == len(self.optional_names):
            padding_mask_names = [name for name in mask_names if "padding" in name or name == "attention_mask"]
            return (padding_mask_names or mask_names)[0] if _has_padding_pattern(value) or not may_be_labels else None
        if may_be_labels or not unbound_names or "mask" in unbound_names[0]:
            return None
        return unbound_names[0] if "len" in unbound_names[0] or not _has_one_value_per_sample(value) else None

    def _can_be_labels(self, value: Any, first_input: Any, unbound_names: list[str]) -> bool:
        """Return whether the last field `value` is plausible as labels and implausible as the next parameter."""
        if _has_one_value_per_sample(value):
            return not (unbound_names and "len" in unbound_names[0])
        if not unbound_names:
            return not self.has_var_positional
        if "mask" in unbound_names[0]:
            return not _is_position_mask(value, first_input)
        is_float = value.is_floating_point() if torch.is_tensor(value) else np.asarray(value).dtype.kind == "f"
        has_same_length = not is_array(first_input) or len(value) == len(first_input)
        return has_same_length and not is_float and not unbound_names[0].endswith("ids")
