"""Build the network that `--model` specifies: a built-in network, a timm model, or a user-defined factory."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unalike.errors import InputError, create_unknown_name_error, get_first_line, import_optional_module
from unalike.jobs.fingerprints import compute_fingerprint
from unalike.models.module_fingerprints import compute_module_fingerprints
from unalike.models.networks import append_linear_head, build_cnn, build_mlp
from unalike.regularization.head_detection import find_default_hook_point
from unalike.seeding import use_seed

BUILT_IN_MODEL_NAMES = ("mlp", "cnn")


def _import_timm() -> Any:
    return import_optional_module("timm", "images")


def import_factory(name: str) -> Callable[..., nn.Module]:
    """Import the function or class that `name` specifies as `module:factory` or `path/file.py:factory`.

    The import executes the user's code.
    """
    location, _, attribute = name.rpartition(":")
    directory, module_name = os.getcwd(), location
    if is_file := location.endswith(".py"):
        directory, module_name = str(Path(location).resolve().parent), Path(location).stem
    if directory not in sys.path:
        sys.path.append(directory)
    try:
        module = importlib.import_module(module_name)
        if is_file and Path(getattr(module, "__file__", None) or "").resolve() != Path(location).resolve():
            raise ImportError(f"the module name {module_name!r} already refers to {module!r}. Rename the file")
        return getattr(module, attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import the model {name!r}: {error}.") from error


def _replace_timm_heads(model: Any, input_shape: Sequence[int], output_count: int, dropout: float) -> nn.Module:
    """Remove all classifier heads of the timm `model` and append a single linear head."""
    model.reset_classifier(0)
    with torch.no_grad():
        feature_count = model.eval()(torch.zeros(1, *input_shape)).shape[1]
    return nn.Sequential(append_linear_head(model, feature_count, output_count, dropout)).train()


@dataclass(frozen=True)
class Architecture:
    """A specification from which networks are built.

    Attributes:
        name: A built-in model name, a timm model name, or a factory in the form `module:factory`.
        frozen: Whether the timm model is a frozen backbone, in which case `build` returns an MLP for its features.
        factory: A factory to use instead of importing `name`.
    """

    name: str
    frozen: bool = False
    factory: Callable[..., nn.Module] | None = None

    @classmethod
    def from_name(cls, name: str, frozen: bool = False) -> "Architecture":
        """Validate `name` and return its architecture, without importing the user's code."""
        architecture = cls(name.removeprefix("timm/") if ":" not in name else name, frozen)
        if architecture.is_timm and not _import_timm().is_model(architecture.name):
            raise create_unknown_name_error("model", name, [*BUILT_IN_MODEL_NAMES, *_import_timm().list_models()])
        if frozen and not architecture.is_timm:
            raise InputError("--frozen needs a pretrained model: pass a timm model name to --model.")
        return architecture

    @property
    def is_factory(self) -> bool:
        return ":" in self.name

    @property
    def is_timm(self) -> bool:
        return not self.is_factory and self.name not in BUILT_IN_MODEL_NAMES

    @property
    def is_fine_tuned(self) -> bool:
        return self.is_timm and not self.frozen

    def compute_fingerprint(self, input_shape: Sequence[int], output_count: int) -> str:
        """Return a fingerprint of the code that the factory references and the network that it builds.

        The fingerprint is empty for built-in and timm models.
        """
        if not self.is_factory:
            return ""

        def compute_network_fingerprints() -> set[tuple[str, str]]:
            with use_seed(0):
                model = self._build_from_factory(input_shape, output_count)
            return {
                *compute_module_fingerprints(model).items(),
                ("parameters", compute_fingerprint(list(model.parameters()))),
            }

        code_fingerprint = compute_fingerprint(self.factory or import_factory(self.name))
        # The network reflects any files that the factory reads. Values that differ between two builds are ignored.
        stable_fingerprints = compute_network_fingerprints() & compute_network_fingerprints()
        return compute_fingerprint(code_fingerprint, sorted(stable_fingerprints))

    def get_pretrained_config(self) -> dict[str, Any]:
        """Return timm's pretrained config, with `input_size`, and `mean` and `std` for pixel values in [0, 1]."""
        try:
            return vars(_import_timm().get_pretrained_cfg(self.name, allow_unregistered=False))
        except RuntimeError as error:
            raise InputError(f"timm has no weights named {self.name!r}.") from error

    def create_timm_model(self, input_shape: Sequence[int], output_count: int | None, pretrained: bool) -> nn.Module:
        """Create the timm model for images of `input_shape`.

        With `output_count=0` the model returns features, and with None it keeps its pretrained classifier.
        """
        has_fixed_size = self.get_pretrained_config()["fixed_input_size"]
        options: dict[str, Any] = {"img_size": tuple(input_shape[1:])} if has_fixed_size else {}
        try:
            return _import_timm().create_model(self.name, pretrained=pretrained, num_classes=output_count, **options)
        except Exception as error:  # Hugging Face Hub errors have no common base class.
            raise InputError(f"Cannot load the model {self.name!r}: {get_first_line(error)}") from error

    def _build_from_factory(self, input_shape: Sequence[int], output_count: int) -> nn.Module:
        factory = self.factory or import_factory(self.name)
        required_count = sum(
            parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            and parameter.default is parameter.empty
            for parameter in inspect.signature(factory).parameters.values()
        )
        if required_count > 2:
            raise InputError(
                f"{self.name} must accept (inputs, outputs), (outputs) or no arguments, "
                f"but it requires {required_count} arguments."
            )
        input_size = input_shape[0] if len(input_shape) == 1 else tuple(input_shape)
        model = factory(*{0: (), 1: (output_count,), 2: (input_size, output_count)}[required_count])
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.name} must return a torch.nn.Module, but returned {type(model).__name__}.")
        try:
            with torch.no_grad():
                output_shape = tuple(model.eval()(torch.zeros(2, *input_shape)).shape[1:])
        except (RuntimeError, AttributeError) as error:
            raise InputError(
                f"{self.name} must map inputs of shape {tuple(input_shape)} to a tensor: {get_first_line(error)}"
            ) from error
        if output_shape != (output_count,):
            raise InputError(f"{self.name} must return {output_count} outputs per row, got shape {output_shape}.")
        return model.train()

    def build(
        self, input_shape: Sequence[int], output_count: int, dropout: float = 0.0, pretrained: bool = True
    ) -> nn.Module:
        """Build the network for rows of `input_shape`, with a dropout layer before its head."""
        if self.is_factory:
            model = self._build_from_factory(input_shape, output_count)
        elif self.is_fine_tuned:
            model = self.create_timm_model(input_shape, output_count, pretrained)
        elif self.name == "cnn":
            return build_cnn(input_shape, output_count, dropout)
        else:
            return build_mlp(input_shape, output_count, dropout)
        try:
            head_name = find_default_hook_point(model).name
        except InputError:
            if self.is_factory:
                raise
            # Distilled and two-branch timm models have several heads.
            return _replace_timm_heads(model, input_shape, output_count, dropout)
        model.set_submodule(head_name, nn.Sequential(nn.Dropout(dropout), model.get_submodule(head_name)))
        return model
