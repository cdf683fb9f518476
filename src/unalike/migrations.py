"""Migration of objects that release 0.3.0 pickled, such as attached models, estimators, penalties and systems.

A pickle refers to classes and functions by module path, to instance attributes by name, and to the hooks on a model by
method name. The three tables below map each such name that has changed to its current name, so a change to one of
these names in a picklable class requires a new entry. Pickling a migrated object again writes only current names.

- A class in a module that no longer exists is served by an import finder, which also renames its attributes.
- A class that kept its import path must pass its state through `migrate_state` in its own `__setstate__`.

`import unalike` imports this module, so it imports the targets of the tables only when a pickle requests them.
"""

import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: For each removed module, the current path of each of its picklable globals, relative to `unalike`.
MOVED_GLOBALS: dict[str, dict[str, str]] = {
    "unalike.hooks": {},
    "unalike.hooks.attachment": {
        "Attachment": "regularization.attachment.Attachment",
        "attach": "regularization.attachment.attach",
        "attachments": "regularization.attachment.attachments",
        "detach": "regularization.attachment.detach",
    },
    "unalike.hooks.axes": {
        "Follower": "regularization.axis_inference.AxisDetector",
        "SiteAxes": "regularization.axis_inference.HookPointAxes",
    },
    "unalike.hooks.features": {
        "Features": "regularization.feature_capture.Features",
        "capture": "regularization.feature_capture.capture",
    },
    "unalike.hooks.inline": {"diversify": "regularization.inline.diversify"},
    "unalike.hooks.push": {"Pusher": "regularization.gradient_regularizer.GradientRegularizer"},
    "unalike.hooks.rows": {"Orientation": "regularization.feature_rows.SequenceOrientation"},
    "unalike.hooks.silence": {"Watch": "regularization.inactivity.InactivityMonitor"},
    "unalike.hooks.sites": {"Site": "tracing.hook_points.HookPoint"},
    "unalike.hooks.taps": {"Tap": "regularization.activation_hooks.ActivationHook"},
    "unalike.training.models": {
        "AveragePool": "models.networks.AveragePool",
        "Perceptron": "models.networks.Perceptron",
    },
}

_HOOK_MANAGER_ATTRIBUTES = {
    "_follower": "_axis_detector",
    "_mask_name": "_mask_keyword",
    "_model": "_model_ref",
    "_running": "_is_forward_running",
    "_taps": "_hooks",
}
#: For the current path of each class, the current names of its renamed instance attributes.
RENAMED_ATTRIBUTES: dict[str, dict[str, str]] = {
    "nn.bag_of_features.BagOfFeatures": {"_settled": "_is_initialized"},
    "penalties.critics.LDMCritics": {
        "_players": "_critics_and_optimizer",
        "_recent": "_replay_buffer",
        "_steps": "_step_count",
        "_warned": "_has_warned",
    },
    "regularization.activation_hooks.ActivationHook": {
        "calls": "call_count",
        "listener": "manager",
        "orient": "orientation",
        "site": "hook_point",
        "window": "dropout_interceptor",
    },
    "regularization.attachment.Attachment": {
        **_HOOK_MANAGER_ATTRIBUTES,
        "_fed": "_fed_inputs",
        "_fed_at": "_step_count_at_feed",
        "_passed": "_keyword_inputs",
        "_pauses": "_pause_depth",
        "_predicts_next": "_is_causal_lm",
        "_pushers": "_regularizers",
        "_watch": "_inactivity_monitor",
        "_withheld": "_fallback_labels",
    },
    "regularization.axis_inference.AxisDetector": {
        "_ending": "_stop_handle",
        "_thread": "_thread_id",
        "axes": "hook_point_axes",
        "lineage": "tracer",
    },
    "regularization.axis_inference.HookPointAxes": {
        "declared": "declared_widths",
        "seen": "traced_shapes",
        "site": "hook_point",
        "time_first": "is_time_first",
        "tries_left": "remaining_attempts",
    },
    "regularization.feature_capture.Features": {
        **_HOOK_MANAGER_ATTRIBUTES,
        "_given_mask": "_explicit_mask",
        "_seen": "_captured_calls",
    },
    "regularization.feature_rows.SequenceOrientation": {"transposes": "needs_transpose"},
    "regularization.gradient_regularizer.GradientRegularizer": {
        "last": "last_stats",
        "paused": "is_paused",
        "pushes": "step_count",
        "recent": "feature_history",
        "skip": "skip_reason",
        "ticket": "registry_id",
    },
}

_HOOK_MANAGER_METHODS = {"_begin": "_start_forward", "_end": "_finish_forward", "_follow": "_start_axis_tracing"}
#: For the current path of each moved class, the current names of the renamed methods that it registers as hooks.
RENAMED_METHODS: dict[str, dict[str, str]] = {
    "regularization.activation_hooks.ActivationHook": {"close_window": "stop_dropout_interception"},
    "regularization.attachment.Attachment": _HOOK_MANAGER_METHODS,
    "regularization.axis_inference.AxisDetector": {"stop": "stop_tracing"},
    "regularization.feature_capture.Features": _HOOK_MANAGER_METHODS,
}


def import_global(path: str) -> Any:
    """Import and return the class or function at the dotted `path`, which is relative to `unalike`."""
    module_name, _, name = path.rpartition(".")
    return getattr(import_module(f"unalike.{module_name}"), name)


def migrate_state(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled `state` of an instance of `cls` with current attribute names, without modifying `state`."""
    new_names = RENAMED_ATTRIBUTES[f"{cls.__module__}.{cls.__qualname__}".removeprefix("unalike.")]
    return {new_names.get(name, name): value for name, value in state.items()}


@cache
def _create_migrating_subclass(path: str) -> type:
    """Return a subclass of the class at `path` that accepts the old attribute names and method names.

    A bound method is unpickled as `getattr(instance, name)`, which in a cyclic graph can run before or after the
    instance's `__setstate__`. An instance with renamed methods therefore remains an instance of the subclass, and
    its copies are instances of the current class. All other instances change to the current class immediately.
    """
    current_class = import_global(path)
    old_methods = {name: getattr(current_class, new_name) for name, new_name in RENAMED_METHODS.get(path, {}).items()}

    def set_state(self: Any, state: dict[str, Any]) -> None:
        if not old_methods:
            self.__class__ = current_class
        state = migrate_state(current_class, state)
        if hasattr(current_class, "__setstate__"):
            current_class.__setstate__(self, state)
        else:
            vars(self).update(state)

    def reduce_to_current_class(self: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (current_class,), self.__getstate__()

    namespace = {"__module__": __name__, "__setstate__": set_state, "__reduce_ex__": reduce_to_current_class}
    return type(current_class.__name__, (current_class,), namespace | old_methods)


def _resolve_moved_global(module_name: str, name: str) -> Any:
    path = MOVED_GLOBALS[module_name].get(name)
    if path is None:
        raise AttributeError(f"module {module_name!r} exists only to load pickles of 0.3.0, and has no {name!r}")
    return _create_migrating_subclass(path) if path in RENAMED_ATTRIBUTES else import_global(path)


class _RemovedModuleImporter:
    """An import finder and loader for the removed modules in `MOVED_GLOBALS`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        loader: Any = self  # Subclassing `importlib.abc.Loader` would slow down `import unalike`.
        return ModuleSpec(name, loader, is_package=True) if name in MOVED_GLOBALS else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which selects the default module creation."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_resolve_moved_global, module.__name__)


@cache
def register_import_finder() -> None:
    """Make the removed modules importable by `pickle`. The finder runs last, so it never shadows a real module."""
    sys.meta_path.append(_RemovedModuleImporter())
