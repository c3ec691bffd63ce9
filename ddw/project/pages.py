"""Filling the Jinja2 templates that lie in a package's page/ folder."""

from typing import Any

import jinja2


def render_page(package: str, template: str, **values: Any) -> bytes:
    """Every value is escaped. `values` are also known to the macros that the template imports."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= values
    page = environment.get_template(template).render()
    return page.encode("utf-8", "backslashreplace")  # a file's name need not be valid text
