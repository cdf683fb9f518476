"""Format Markdown tables and insert them into the generated sections of a docs page."""

import re
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def format_markdown_table(rows):
    """Return `rows` as a Markdown table. The first row is the header."""
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def replace_section(text, name, content):
    """Return `text` with `content` between the markers <!-- name --> and <!-- end -->."""
    updated_text, match_count = re.subn(
        rf"(<!-- {name} -->\n).*?(<!-- end -->)", lambda match: f"{match[1]}{content}\n{match[2]}", text, flags=re.S
    )
    if match_count != 1:
        raise ValueError(f"The page must have one section named {name}, but has {match_count}.")
    return updated_text
