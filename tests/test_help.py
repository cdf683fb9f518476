"""`help()` on a public name must be sufficient to call it."""

import inspect
import re

import unalike

PUBLIC_MODULE_NAMES = ["functional", "generalization", "nn", "penalties", "sklearn", "systems"]
DOCS_REFERENCE_PATTERN = re.compile(r"docs/|\w\.md\b")


def iter_public_objects():
    for module in [unalike, *(getattr(unalike, name) for name in PUBLIC_MODULE_NAMES)]:
        yield from (getattr(module, name) for name in module.__all__ if callable(getattr(module, name)))


def get_documented_callables(public_object):
    """Return `public_object` if it is a function, or else the constructor and public methods that unalike defines."""
    if not inspect.isclass(public_object):
        return [public_object]
    members = inspect.getmembers(public_object, inspect.isroutine)
    public_members = [
        member for name, member in members if name in ("__init__", "__call__") or not name.startswith("_")
    ]
    return [member for member in public_members if (getattr(member, "__module__", None) or "").startswith("unalike")]


def find_violations(function):
    parameters = inspect.signature(function).parameters.values()
    violations = [
        f"{function.__qualname__} accepts **{parameter.name}"
        for parameter in parameters
        if parameter.kind is parameter.VAR_KEYWORD
    ]
    if DOCS_REFERENCE_PATTERN.search(function.__doc__ or ""):
        violations.append(f"{function.__qualname__} refers to a docs page")
    return violations


def test_variadic_keywords_and_docs_references_are_detected():
    def handle_any_keyword(x, **options):
        """See docs/attach.md."""

    assert len(find_violations(handle_any_keyword)) == 2


def test_public_callables_have_explicit_parameters_and_self_contained_docstrings():
    violations = set()
    for public_object in iter_public_objects():
        violations.update(
            violation for function in get_documented_callables(public_object) for violation in find_violations(function)
        )
        if not public_object.__doc__ or DOCS_REFERENCE_PATTERN.search(public_object.__doc__):
            violations.add(f"{public_object.__qualname__} has no self-contained docstring")
    # `**settings` are the parameters of the caller's formula, so the signature cannot list them.
    assert sorted(violations - {"Penalty.__init__ accepts **settings"}) == []
