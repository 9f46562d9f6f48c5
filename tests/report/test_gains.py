"""The chart of gains."""

import pytest

from tilemul.bench.cases import Case
from tilemul.bench.gains import WORK, gains
from tilemul.bench.race import Result
from tilemul.bench.suites import GPU_SUITES, SUITES, Heat
from tilemul.report.plot import gains_chart


def result(group, **peers):
    return Result(Case(group, 1, 1, 1), {"tilemul": 1.0, **peers}, {}, {}, None)


def test_every_suite_has_words():
    assert WORK.keys() == (SUITES | GPU_SUITES).keys()


def test_a_gain_is_over_the_fastest_peer_and_classes_weigh_the_same():
    raced = [result("few", numpy=2, torch=50), result("few", torch=8), result("many", numpy=1)]
    found = gains(
        [
            (Heat("weights", "w4a8", [], {}), [*raced, result("alone")]),
            (Heat("matmul", "int8", [], {}), [result("alone")]),
        ]
    )
    assert found == [("Quantised layers, int4 weights", pytest.approx(2))]


def test_the_chart_has_a_bar_for_each_gain_from_the_top_down(tmp_path):
    figure = gains_chart(
        [("first", 0.5), ("again", 0.9), ("again", 0.7)], "CPU", tmp_path / "a.png"
    )
    (axes,) = figure.axes
    assert [bar.get_width() for bar in axes.patches] == [0.5, 0.9, 0.7]
    assert [x.get_text() for x in axes.get_yticklabels()] == ["first", "again", "again"]
    assert axes.yaxis_inverted()
    assert figure.get_suptitle() == "CPU"
    assert list(axes.lines[0].get_xdata()) == [1, 1]
    assert axes.get_xlim()[1] > 1
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
