"""Fill a template. Every page extends `base.html` and loads nothing from outside itself."""

import html
import math
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from trimnorm.common.tables import MISSING

_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Figure:
    """A chart and its caption, for the `show_figures` macro."""

    title: str
    svg: Markup


def number(value: float | None, spec: str = ".3g") -> str:
    """Format a figure for reading; a dash stands for one that is missing or not finite."""
    if value is None or not math.isfinite(value):
        return MISSING
    return format(value, spec)


def render_page(template: Path, *, title: str, **context: object) -> str:
    """Return the page as text. Strings are escaped; charts arrive as `Markup`."""
    environment = Environment(
        loader=FileSystemLoader([template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment.get_template(template.name).render(title=title, **context)


def in_frame(page: str, title: str) -> str:
    """Wrap a page in a frame for a notebook, so that neither gets the other's styles."""
    style = "width: 100%; height: 48rem; border: 0"
    # Without a base of its own, its links would load the notebook inside it.
    source = html.escape(page.replace("<head>", '<head><base href="about:srcdoc">', 1))
    # A notebook stores it as UTF-8, and the file names in a page need not be valid Unicode.
    source = source.encode(errors="backslashreplace").decode()
    return f'<iframe title="{html.escape(title)}" style="{style}" srcdoc="{source}"></iframe>'
