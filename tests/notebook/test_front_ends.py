import pytest

from tests.notebook.front_ends import front_end, tour

pytestmark = pytest.mark.xdist_group("browser")


@pytest.mark.parametrize("name", ["Notebook 7", "VS Code", "Colab"])
def test_views_are_live_readable_and_clickable(lab, name):
    with front_end(lab, name) as host:
        tour(host)
