"""Render Jinja templates as self-contained HTML pages."""

import warnings
from base64 import b64encode
from io import BytesIO
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from unalike.reporting.tables import format_table
from unalike.version import __version__


def _encode_data_url(figure: Figure) -> str:
    buffer = BytesIO()
    with warnings.catch_warnings():
        # A name whose glyphs are missing from the figure's font is still readable in the report's tables.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(buffer, format="png", dpi=140)
    return "data:image/png;base64," + b64encode(buffer.getvalue()).decode()


def render_template(template_path: str, **variables: Any) -> str:
    """Render the template at `template_path`, relative to the package, with all `variables` HTML-escaped."""
    environment = Environment(loader=PackageLoader("unalike", "."), autoescape=True, undefined=StrictUndefined)
    environment.globals["format_table"] = format_table
    environment.filters["data_url"] = _encode_data_url
    return environment.get_template(template_path).render(version=__version__, **variables)
