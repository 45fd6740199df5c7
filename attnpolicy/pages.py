"""Offline pages, in which users' text stays text."""

from pathlib import Path
from typing import Any

from attnpolicy.terminal import printable


def render(template: str, filters: dict[str, Any] | None = None, **values: object) -> str:
    """Fill in a template, named by its path in the package."""
    import jinja2  # here, so that reading a report does not wait for it

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters.update(filters or {})
    return pages.get_template(template).render(values)
