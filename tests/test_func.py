import pytest

import gpulab as gl
from tests.helpers import assert_close
from tests.nn.twins import assert_same_facts, filled, given


def tied(lib):
    model = lib.nn.Sequential(lib.nn.Linear(3, 3), lib.nn.Tanh(), lib.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return filled(lib, model)


def adapted_loss(lib, model, x):
    weights = dict(model.named_parameters())
    gradients = lib.autograd.grad(model(x).square().mean(), weights.values(), create_graph=True)
    fast = {name: weight - 0.1 * g for (name, weight), g in zip(weights.items(), gradients, strict=True)}
    return lib.func.functional_call(model, fast, x, strict=True).square().mean()


def test_meta_learning_as_in_pytorch():
    def facts(lib):
        model, x = tied(lib), given(lib, 4, 3)
        (loss := adapted_loss(lib, model, x)).backward()
        yield loss, [weight.grad for weight in model.parameters()]
        yield lib.func.functional_call(model, [{"0.weight": lib.eye(3)}], (x,), tie_weights=False)
        with pytest.raises(RuntimeError, match=r"0\.bias"):
            lib.func.functional_call(model, {}, x, strict=True)
        with pytest.raises((ValueError, RuntimeError)):
            lib.func.functional_call(model, {"0.weight": lib.eye(2)}, x)
        yield model(x)

    assert_same_facts(facts)


def test_it_is_replayed():
    model, x = tied(gl), gl.randn(4, 3)
    step = gl.capture(lambda x: adapted_loss(gl, model, x).detach())
    step(x * 2)
    assert_close(step(x), adapted_loss(gl, model, x))
    assert step.replays == 1
