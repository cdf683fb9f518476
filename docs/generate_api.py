"""Generate the API reference in docs/api from the docstrings: python -m docs.generate_api"""

from pathlib import Path

import griffe

API_DIRECTORY = Path(__file__).with_name("api")
NAMESPACES = ["functional", "penalties", "nn", "generalization", "systems", "sklearn"]
#: These classes are returned by public functions, or are imported from their own modules.
ADDITIONAL_PAGES = {
    "results": (
        "The objects that the functions of `unalike` return.",
        [
            "inspection.report.Inspection",
            "compression.report.Shrunk",
            "comparison.report.Comparison",
            "comparison.report.RunComparison",
            "auditing.report.ModelAudit",
            "auditing.report.TrainingAudit",
            "inference.predictor.Predictor",
            "serialization.shrunk_model.ShrunkModel",
            "exporters.result.ExportResult",
            "regularization.feature_capture.Features",
        ],
    ),
    "integrations": (
        "Callbacks for Lightning and for the Transformers Trainer.",
        ["integrations.lightning.UnalikeCallback", "integrations.transformers.UnalikeCallback"],
    ),
}
SECTION_TITLES = {"parameters": "Parameter", "attributes": "Attribute"}


def format_signature(name, function):
    """Return the call signature of `function` without annotations and without `self`."""
    arguments, has_star = [], False
    for parameter in function.parameters:
        if parameter.kind is griffe.ParameterKind.var_positional:
            arguments.append(f"*{parameter.name}")
            has_star = True
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            arguments.append(f"**{parameter.name}")
        elif parameter.name not in ("self", "cls"):
            if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
                arguments.append("*")
                has_star = True
            arguments.append(parameter.name + ("" if parameter.default is None else f"={parameter.default}"))
    return f"{name}({', '.join(arguments)})"


def format_cell(text):
    return " ".join(text.split()).replace("|", r"\|")


def format_docstring(definition):
    """Return the Markdown blocks of a Google-style docstring."""
    if definition.docstring is None:
        return []
    blocks = []
    for section in definition.docstring.parse("google", warnings=False, returns_multiple_items=False):
        match section.kind.value:
            case "text":
                prose, prompt, doctest = section.value.partition(">>>")
                blocks += [prose.strip(), f"```pycon\n{prompt}{doctest}\n```" if prompt else ""]
            case "parameters" | "attributes":
                rows = [f"| `{item.name}` | {format_cell(item.description)} |" for item in section.value]
                blocks.append(
                    "\n".join([f"| {SECTION_TITLES[section.kind.value]} | Description |", "|---|---|", *rows])
                )
            case "returns" | "yields":
                blocks += [f"**{section.kind.value.title()}:** {item.description}" for item in section.value]
            case "raises" | "warns":
                title = section.kind.value.title()
                blocks += [f"**{title}** `{item.annotation}`: {item.description}" for item in section.value]
            case "examples":
                blocks += [text if kind.value == "text" else f"```pycon\n{text}\n```" for kind, text in section.value]
            case _:
                content = section.value.contents
                blocks.append(f"```pycon\n{content}\n```" if ">>>" in content else f"**{section.title}:** {content}")
    return [block for block in blocks if block]


def format_definition(name, definition, show_signature):
    """Return the Markdown blocks of a function, a constant, or a class with its documented public members."""
    blocks = [f"## `{name}`"]
    constructor = definition.all_members.get("__init__") if definition.is_class else definition
    if show_signature and constructor is not None and constructor.is_function:
        blocks.append(f"```python\n{format_signature(name, constructor)}\n```")
    blocks += format_docstring(definition)
    if definition.is_class:
        for base in definition.mro():
            if base.name.endswith("Measurements"):  # A result's data class documents its attributes.
                blocks += format_docstring(base)[1:]
        for member_name, member in definition.all_members.items():
            if not member_name.startswith(("_", "on_")) and member.docstring is not None:
                heading = format_signature(member_name, member) if member.is_function else member_name
                blocks += [f"### `{name}.{heading}`", *format_docstring(member)]
    return blocks


def list_exports(module):
    """Return the functions, classes and constants in the `__all__` of `module`, keyed by name."""
    members = {str(name): module[str(name)] for name in module.exports if str(name) in module.members}
    return {name: member for name, member in members.items() if not member.is_module}


def render_pages():
    """Return the text of every page, keyed by file name."""
    package = griffe.load("unalike", search_paths=[Path(__file__).parents[1] / "src"], allow_inspection=False)
    modules = {"unalike": package} | {name: package[name] for name in NAMESPACES}
    pages = {
        name: (f"`{module.path}`", module.docstring.value, list_exports(module)) for name, module in modules.items()
    }
    for name, (summary, paths) in ADDITIONAL_PAGES.items():
        names = paths if name == "integrations" else [path.rpartition(".")[2] for path in paths]
        pages[name] = name.title(), summary, dict(zip(names, (package[path] for path in paths), strict=True))
    index_lines = [
        "# API reference",
        "",
        "These pages are generated from the docstrings.",
        "",
        "| Page | Names |",
        "|---|---|",
    ]
    texts = {}
    for page_name, (title, summary, definitions) in pages.items():
        blocks = []
        for name, definition in definitions.items():
            blocks += format_definition(name, definition, show_signature=page_name != "results")
        texts[f"{page_name}.md"] = "\n\n".join([f"# {title}", summary, *blocks]) + "\n"
        index_lines.append(f"| [{title}]({page_name}.md) | {', '.join(f'`{name}`' for name in definitions)} |")
    return texts | {"README.md": "\n".join(index_lines) + "\n"}


if __name__ == "__main__":
    API_DIRECTORY.mkdir(exist_ok=True)
    for file_name, text in render_pages().items():
        (API_DIRECTORY / file_name).write_text(text, encoding="utf-8")
