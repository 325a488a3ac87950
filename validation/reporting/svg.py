"""Converting matplotlib figures and equations to inline SVG."""

import io
import re
from functools import cache
from hashlib import sha256
from typing import Any

import matplotlib as mpl
from markupsafe import Markup
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import math_to_image

from dpxfin.spec import Formula

_TAG = re.compile(r"<[^>]+>")
_ID_REFERENCE = re.compile(r'(?:url\(|href=")#([^")]+)')
_FRACTION = re.compile(r"([_^]\{(?:[^{}]|\{[^{}]*\})*\})|\\frac")  # group 1 skips exponents and subscripts
_OPERATOR = re.compile(r"(?<=[\w}] )\\(?:ln|log|exp|max|min)(?![a-z])")
_ID_ATTRIBUTE = re.compile(r'( id="|url\(#|href="#)([^")]+)("?)')


def use_style(settings: dict[str, Any]) -> Any:
    """Return a context with `settings` on top of matplotlib's defaults, so that a user's style changes no report."""
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    merged: Any = {**defaults, "svg.hashsalt": "dpxfin", **settings}
    return mpl.rc_context(merged)


def embed_svg(document: str, label: str) -> Markup:
    """Convert the SVG `document` to an inline element with the accessible name `label` and page-unique ids."""
    size = re.search(r'viewBox="0 0 ([\d.]+) ([\d.]+)"', document)
    assert size is not None
    body = re.sub(r"<(metadata|style)\b.*?</\1>", "", document[document.index(">", size.end()) + 1 :], flags=re.DOTALL)
    referenced_ids = {name for tag in _TAG.findall(body) for name in _ID_REFERENCE.findall(tag)}
    prefix = "s" + sha256((label + body).encode()).hexdigest()[:6]

    def rename_id(match: re.Match[str]) -> str:
        return f"{match[1]}{prefix}{match[2]}{match[3]}" if match[2] in referenced_ids else ""

    # Only tags are rewritten. matplotlib has escaped the text between them, which may be a user's.
    body = _TAG.sub(lambda tag: " ".join(_ID_ATTRIBUTE.sub(rename_id, tag[0]).split()), body)
    opening = Markup('<svg role="img" aria-label="{0}" viewBox="0 0 {1} {2}" width="{1}pt" height="{2}pt">')
    return opening.format(label, size[1], size[2]) + Markup(body)


@cache
def render_equations(formula: Formula) -> tuple[Markup, ...]:
    """Render each equation of `formula` as SVG outlines, which need no font.

    Raises:
        ValueError: mathtext cannot parse an equation.
    """
    images = []
    for latex in formula.equations:
        buffer = io.BytesIO()
        try:
            with use_style({"savefig.transparent": True}):
                # Display-size fractions stay legible; mathtext shrinks those of \frac as if within a line.
                display = _FRACTION.sub(lambda match: match[1] or r"\dfrac", latex)
                display = _OPERATOR.sub(r"\\,\g<0>", display)  # mathtext would set "2 \ln" as "2ln"
                math_to_image(f"${display}$", buffer, FontProperties(size=13, math_fontfamily="cm"), format="svg")
        except ValueError as error:
            raise ValueError(
                f"spec/{formula.page}: mathtext cannot draw an equation of {formula.id}: {error}"
            ) from error
        images.append(embed_svg(buffer.getvalue().decode(), latex))
    return tuple(images)
