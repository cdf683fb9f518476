"""Feature diversity for PyTorch: find redundant units, train them apart, learn whether it helped."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unalike import migrations
from unalike.version import __version__ as __version__

if TYPE_CHECKING:
    from unalike import functional, generalization, nn, penalties, sklearn, systems
    from unalike.auditing.api import audit
    from unalike.comparison.api import compare
    from unalike.comparison.user_runs import compare_runs
    from unalike.compression.api import shrink
    from unalike.errors import InputError
    from unalike.exporters.api import export
    from unalike.inspection.api import inspect
    from unalike.inspection.report import SideBySide
    from unalike.inspection.tracker import Tracker
    from unalike.kernels.backends import use_cuda_kernels
    from unalike.regularization import Attachment, attach, attachments, capture, detach
    from unalike.regularization.inline import diversify
    from unalike.serialization.storage import load

__all__ = [
    "Attachment",
    "InputError",
    "SideBySide",
    "Tracker",
    "attach",
    "attachments",
    "audit",
    "capture",
    "compare",
    "compare_runs",
    "detach",
    "diversify",
    "export",
    "functional",
    "generalization",
    "inspect",
    "load",
    "nn",
    "penalties",
    "shrink",
    "sklearn",
    "systems",
    "use_cuda_kernels",
]

migrations.register_import_finder()

# Names load on first use, so that `unalike --help` needs no torch and `attach` no pandas.
_HOMES = {
    "InputError": "errors",
    "audit": "auditing.api",
    "compare": "comparison.api",
    "compare_runs": "comparison.user_runs",
    "diversify": "regularization.inline",
    "export": "exporters.api",
    "load": "serialization.storage",
    "shrink": "compression.api",
    "use_cuda_kernels": "kernels.backends",
    "inspect": "inspection.api",
    "SideBySide": "inspection.report",
    "Tracker": "inspection.tracker",
    **dict.fromkeys(["Attachment", "attach", "attachments", "capture", "detach"], "regularization"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'unalike' has no attribute {name!r}")
    module = import_module(f"unalike.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
