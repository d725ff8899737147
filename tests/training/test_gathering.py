from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpulab.training import gathering

LAYOUTS = [np.asarray, np.asfortranarray, lambda x: x.astype(">f8"), lambda x: x[::-1], lambda x: x[:, 0]]


@given(st.sampled_from(LAYOUTS), st.lists(st.integers(0, 19), min_size=1, max_size=12), st.booleans(), st.booleans())
def test_rows_arrive_from_any_layout_on_any_number_of_threads(layout, rows, consecutive, threaded):
    values = layout(np.arange(60, dtype=np.float32).reshape(20, 3))
    expected = values[5 : 5 + len(rows)] if consecutive else values[rows]
    out = np.full(expected.shape, np.nan, np.float32)
    with mock.patch.multiple(gathering, _BYTES_A_THREAD=4 if threaded else 1000, _THREADS=5):
        gathering.copy_rows(values, 5 if consecutive else np.array(rows), out)
    assert np.array_equal(out, expected)
