from dataclasses import replace

import pytest

from dpxfin.spec import load_formulas
from dpxfin.validation.reporting.svg import render_equations


@pytest.mark.parametrize("formula_id", load_formulas())
def test_every_formula_has_renderable_equations(formula_id):
    images = render_equations(load_formulas()[formula_id])
    assert images
    assert all("<path" in svg for svg in images)


def test_unparsable_equation_error_names_page_and_id():
    with pytest.raises(ValueError, match=r"spec/statistics\.md: .* STA-1"):
        render_equations(replace(load_formulas()["STA-1"], equations=(r"\nonsense{x}",)))
