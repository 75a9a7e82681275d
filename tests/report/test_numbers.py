import pytest
from hypothesis import given
from hypothesis import strategies as st

from windtunnel.report import axis
from windtunnel.report import numbers as n


@pytest.mark.parametrize(
    ("spell", "value", "text"),
    [
        (n.duration, 9.996, "10.0 s"),
        (n.duration, 0.00123, "1.23 ms"),
        (n.duration, 5400, "90.0 min"),
        (n.duration, 9000, "2.50 h"),
        (n.milliseconds, 0.00004, "0.0400 ms"),
        (n.size, 1.5 * 2**30, "1.50 GiB"),
        (n.size, 1023 * 2**20, "1,023 MiB"),
        (n.energy, 15_060, "15.1 kJ"),
        (n.flops, 1.69e14, "169 TFLOP/s"),
        (n.times, 0.996, "1.00×"),
        (n.times, 0.001, "<0.01×"),
        (n.points, -0.0024, "−0.24"),
        (n.points, -1e-7, "0.00"),
        (n.share, 0.003, "0.3%"),
        (n.percent, 0.9119, "91.19%"),
    ],
)
def test_spelling(spell, value, text):
    assert spell(value) == text
    assert spell(None) == n.UNKNOWN


@given(st.floats(1e-12, 1e12))
def test_a_figure_reads_back_to_three_digits(value):
    assert float(n.figure(value).replace(",", "").replace("−", "-")) == pytest.approx(value, rel=0.00501, abs=0)


@given(st.lists(st.floats(1e-3, 1e9), min_size=1, max_size=4), st.sampled_from([axis.linear, axis.logarithmic]))
def test_an_axis_holds_its_values_and_labels_its_ticks_truly(values, make):
    made = make(values)
    assert all(0 < made.place(value) < 1 for value in values)
    assert 2 <= len(made.ticks) <= 8
    for value, label in made.ticks:
        read = float(label.replace(",", "").replace("−", "-"))
        assert made.place(read) == pytest.approx(made.place(value), abs=0.01)


def test_long_labels_get_fewer_ticks_and_keep_the_one_at_zero():
    ticks = axis.linear([-0.003, 0.008], lambda value: f"{value:+.3f}").ticks
    assert [label for _, label in ticks] == ["+0.000", "+0.004", "+0.008"]
