"""Renders this package's HTML templates as self-contained pages."""

import jinja2

from lmcast.outputs.sealed import BLANK_SEAL
from lmcast.units import in_units


def render_page(template: str, **values: object) -> str:
    """Return a page, in which every value is escaped. It is ready to be sealed."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lmcast.reports", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["units"] = in_units
    return environment.get_template(template).render(seal=BLANK_SEAL, **values)
