from itertools import pairwise
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from nvl.cli.render.fabric_heatmap import legend, svg, terminal_rows
from nvl.cli.render.output import table

ROWS = {"r001": (0, 0.00031), "r002": (None, 0.02)}


def test_a_terminal_map_can_be_read_without_colour_and_tells_no_data_from_zero(capsys):
    table([], terminal_rows("loss", (0, 1), ROWS))
    assert capsys.readouterr().out.splitlines() == [
        "      RAIL 0    RAIL 1",
        "r001    0.000%  * 0.031%",
        "r002       -    # 2.000%",
    ]
    assert "* >= 0.010%   # >= 0.100%" in legend("loss")


def test_each_cell_of_an_svg_has_the_colour_of_its_key():
    elements = list(ElementTree.fromstring(svg("loss", (0, 1), ROWS)))
    fills = {text.text: box.get("fill") for box, text in pairwise(elements)}
    cells = [fills[text] for text in ("0.000%", "0.031%", "-", "2.000%")]
    assert cells == [fills[key] for key in ("< 0.001%", ">= 0.010%", "no data", ">= 0.100%")]
    assert len(set(cells)) == 4


@given(st.text(st.characters(), max_size=5))
def test_a_name_stays_text_in_an_svg(noise):
    name = "</text><script>&"
    root = ElementTree.fromstring(svg("use", (0,), {name + noise + "\uffff": (0.5,)}))
    assert {element.tag.partition("}")[2] for element in root} == {"title", "rect", "text"}
    assert any((element.text or "").startswith(name) for element in root)
