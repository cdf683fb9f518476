"""Hash data, settings and code, to decide whether a cached result can be reused.

A pickle refers to a function or a class by name, so its hash does not change when the definition is edited. Here the
user's definitions are hashed by content, with everything that they reference, and a library's by its version.
"""

import ast
import dis
import functools
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import joblib
import torch
from joblib.hashing import NumpyHasher

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# These attributes do not affect behaviour, and Python adds some of them to a class on first use.
_IGNORED_CLASS_ATTRIBUTES = {"__doc__", "__firstlineno__", "__slotnames__", "__annotations__"}


@functools.cache
def hash_package_source() -> str:
    """Return a hash of unalike's source files, which can change without a change of version."""
    return joblib.hash([path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))])


def _is_library_file(file_name: str | None) -> bool:
    if file_name is None:
        return False
    path = Path(file_name)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(_PACKAGE_DIRECTORY) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _is_user_module(module: Any) -> bool:
    # A notebook's module has no file, and an extension type may name a module that does not exist.
    if not isinstance(module, ModuleType) or module.__name__.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not _is_library_file(vars(module).get("__file__"))


def _get_package_version(module_name: str | None) -> str:
    package = sys.modules.get(str(module_name).partition(".")[0])
    return str(getattr(package, "__version__", ""))


def _find_source_files(module_name: str) -> Iterator[tuple[str, Path]]:
    """Yield (package, path) for each user file that importing `module_name` would execute, without importing it."""
    components, search_paths = module_name.split("."), None
    for depth, component in enumerate(components, 1):
        spec = PathFinder.find_spec(component, search_paths)
        if spec is None or _is_library_file(spec.origin):
            return
        search_paths = list(spec.submodule_search_locations or ())
        if spec.origin and spec.origin.endswith(".py"):
            yield ".".join(components[: depth if search_paths else depth - 1]), Path(spec.origin)


def _find_imported_names(source: bytes, package: str) -> Iterator[str]:
    with suppress(SyntaxError, ImportError):  # A module with either error cannot have been executed.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def _read_sources(files: list[tuple[str, Path]]) -> list[bytes]:
    """Return the contents of `files` and of the user files that they import, transitively."""
    sources: dict[Path, bytes] = {}
    for package, path in files:  # The loop appends to `files`, which serves as the work queue.
        if path not in sources:
            sources[path] = path.read_bytes()
            imported_names = _find_imported_names(sources[path], package)
            files += [file for name in imported_names for file in _find_source_files(name)]
    return list(sources.values())


def _list_code_objects(code: CodeType) -> list[CodeType]:
    children = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(descendant for child in children for descendant in _list_code_objects(child))]


def _read_local_import_sources(function: FunctionType) -> list[bytes]:
    """Return the sources of the user modules that the import statements inside `function` load."""
    names = []
    for code in _list_code_objects(function.__code__):
        instructions = [operation for operation in dis.get_instructions(code) if operation.opname != "EXTENDED_ARG"]
        for level, members, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if instruction.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    package = function.__globals__.get("__package__")
                    name = resolve_name("." * level.argval + instruction.argval, package)
                    names += [name, *(f"{name}.{member}" for member in members.argval or ())]
    return _read_sources([file for name in names for file in _find_source_files(name)])


def _get_function_content(function: FunctionType) -> Any:
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A cell is empty until its variable is assigned.
            closure_values.append(cell.cell_contents)
    if _is_library_file(function.__code__.co_filename):  # A library's decorator may close over the user's function.
        return _get_package_version(function.__module__), closure_values
    names = sorted({name for code in _list_code_objects(function.__code__) for name in code.co_names})
    references = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    # A module attribute such as `settings.depth` may have been reassigned after the import.
    modules = [value for value in [*closure_values, *dict(references).values()] if _is_user_module(value)]
    references += [(name, vars(module)[name]) for module in modules for name in names if name in vars(module)]
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__code__, defaults, closure_values, references, _read_local_import_sources(function)


def _get_definition_content(definition: Any) -> Any:
    if isinstance(definition, FunctionType):
        return _get_function_content(definition)
    if isinstance(definition, ModuleType):
        file_name = vars(definition).get("__file__") or ""
        if _is_user_module(definition) and file_name.endswith(".py") and Path(file_name).is_file():
            return _read_sources([(definition.__package__ or "", Path(file_name))])
        return _get_package_version(definition.__name__)
    if not _is_user_module(sys.modules.get(definition.__module__)):
        return _get_package_version(definition.__module__)
    attributes = {name: value for name, value in vars(definition).items() if name not in _IGNORED_CLASS_ATTRIBUTES}
    return definition.__bases__, attributes


def _normalize_value(value: Any) -> Any:
    """Return a deterministic substitute for a `value` that is unpicklable or whose pickle varies between processes."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames, value.co_consts
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense().contiguous()
        return str(value.dtype), tuple(value.shape), value.requires_grad, tensor.view(-1).view(torch.uint8).numpy()
    if isinstance(value, torch.optim.Optimizer):  # Its state is keyed by tensors, which cannot be sorted.
        return type(value), value.state_dict()
    if isinstance(value, frozenset):
        return set(value)
    if isinstance(value, MappingProxyType):
        return dict(value)
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.cached_property):
        return value.func
    # This unwraps static methods, class methods and functions decorated with functools.cache.
    if type(value).__module__ in ("builtins", "functools") and hasattr(value, "__wrapped__"):
        return value.__wrapped__
    return value


class _DefinitionHasher(NumpyHasher):
    """A hasher that replaces each function, class or module by its index in `definitions`, which bounds recursion."""

    def __init__(self, definitions: dict[int, tuple[int, Any]]) -> None:
        super().__init__("sha1", coerce_mmap=True)
        self.definitions = definitions

    def save(self, value: Any) -> None:
        if isinstance(value, FunctionType | ModuleType | type):
            index, _ = self.definitions.setdefault(id(value), (len(self.definitions), value))
            super().save(f"{index} {getattr(value, '__module__', '')}.{value.__name__}")
            return
        try:
            normalized_value = _normalize_value(value)
            (super().save if normalized_value is value else self.save)(normalized_value)
        except (TypeError, pickle.PicklingError):  # A lock or an open file has no content to compare.
            self.save(type(value))


def compute_fingerprint(*values: Any) -> str:
    """Return a hash of `values` and of the code of the functions, classes and modules that they reference."""
    definitions: dict[int, tuple[int, Any]] = {}
    digests = [_DefinitionHasher(definitions).hash(values)]
    while pending_definitions := list(definitions.values())[len(digests) - 1 :]:
        for _, definition in pending_definitions:
            digests.append(_DefinitionHasher(definitions).hash(_get_definition_content(definition)))
    return joblib.hash(digests, "sha1")
