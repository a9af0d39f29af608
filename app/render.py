"""Render the Jinja templates in app/templates. They escape every value, so text stays text."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image
from torch import Tensor

from app import wording
from randombody.wording import percent

NEGATIVE_RGB, POSITIVE_RGB = (225, 29, 72), (37, 99, 235)


def show_whitespace(token: str) -> str:
    return token.replace(" ", "␣").replace("\n", "↵")


def to_heatmap_url(matrix: Tensor) -> str:
    """Return a PNG data URL. Magnitude is opacity, which suits both the light and the dark page."""
    values = (matrix / matrix.abs().max().clamp(min=1e-30)).detach().numpy()[..., None]
    rgba = np.concatenate([np.where(values < 0, NEGATIVE_RGB, POSITIVE_RGB), 255 * abs(values)], 2)
    png = io.BytesIO()
    Image.fromarray(rgba.astype(np.uint8)).save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters.update(
    abbreviate_count=wording.abbreviate_count,
    describe_sizes=wording.describe_sizes,
    explain_terms=wording.explain_terms,
    format_problem=wording.format_problem,
    to_heatmap_url=to_heatmap_url,
    percent=percent,
    pluralize=wording.pluralize,
    probability=wording.format_probability,
    show_whitespace=show_whitespace,
)


def render(template: str, **context: Any) -> str:
    """Return the HTML of templates/TEMPLATE.html."""
    return _environment.get_template(f"{template}.html").render(context)


def render_error(error: Exception | str) -> str:
    return render("error", error=str(error))
