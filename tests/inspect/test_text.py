import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab.inspect.text import format_count, format_time, shorten_path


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


def test_a_long_path_keeps_its_blocks_number_and_its_end():
    path = "bert.encoder.layer.11.attention.output.dense"
    assert [shorten_path(path, width) for width in (44, 33, 20, 8)] == [
        path,
        "…layer.11.attention.output.dense",
        "…11…output.dense",
        "…11…den…",
    ]
    assert shorten_path("embeddings.word_embeddings", 20) == "…word_embeddings"
