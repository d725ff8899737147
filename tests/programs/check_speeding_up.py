"""The same programs with a decorator or two on `train_step`. `make test-programs` runs this."""

import pytest

from tests.programs.harness import NUMBER, PROGRAMS, assert_same_text, run, with_gpulab

STEPPED = [name for name, path in PROGRAMS.items() if "def train_step" in path.read_text()]


def decorated(name, *decorators):
    lines = "".join(f"@torch.{each}\n" for each in decorators)
    source = with_gpulab(PROGRAMS[name].read_text()).replace("def train_step", f"{lines}def train_step")
    return run(source, PROGRAMS[name])


@pytest.mark.filterwarnings("error:capture")
@pytest.mark.parametrize("name", STEPPED)
def test_captured(name):
    printed, variables = decorated(name, "capture")
    assert_same_text(printed, decorated(name)[0], 2e-4)
    assert variables["train_step"].replays >= 2, variables["train_step"].why_plain


@pytest.mark.parametrize("name", STEPPED)
def test_captured_under_autocast(name):
    texts = decorated(name, "capture", "autocast(dtype=torch.bfloat16)")[0], decorated(name)[0]
    half, exact = ([float(number) for number in NUMBER.findall(text)] for text in texts)
    # A gradient penalty magnifies rounding: by its third step, PyTorch's own autocast is up to a quarter off too.
    count = 6 if name == "wgan_gp" else len(exact)
    assert half != exact and half[:count] == pytest.approx(exact[:count], rel=0.05, abs=0.05)
