import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab.inspect.text import format_count, format_time


@pytest.mark.parametrize(
    ("microseconds", "text"), [(None, "–"), (2.5, "2.50 µs"), (999.7, "1.00 ms"), (9999, "10.0 ms"), (4e8, "400 s")]
)
def test_times(microseconds, text):
    assert format_time(microseconds) == text


@given(st.floats(1, 1e17))
def test_a_count_has_three_digits_and_reads_back(count):
    number, _, prefix = format_count(count).partition(" ")
    assert len(number.replace(".", "")) <= 3
    assert float(number) * 1000 ** " kMGTP".index(prefix or " ") == pytest.approx(count, rel=0.0051)
