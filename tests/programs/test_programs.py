"""The programs in pytorch/ are as a PyTorch user writes them. Each must print in gpulab what it prints in PyTorch."""

import pytest

from tests.programs.harness import PROGRAMS, assert_same_text, run_in_both


@pytest.mark.parametrize("name", PROGRAMS)
def test_follows_pytorch(name):
    assert_same_text(*run_in_both(PROGRAMS[name]), 2e-4)
