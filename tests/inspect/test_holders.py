"""What the memory report says holds each buffer."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

import gpulab as gl
from gpulab import nn, optim

COUNT = 77_056  # of a size that nothing else has


def big():
    return gl.ones(COUNT)


def holders(variables, largest=4 * COUNT):
    (place,) = (place for place in gl.memory_report(variables=variables).places if place.largest == largest)
    return place.holders


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = big()


def closure():
    kept = big()
    return lambda: kept


def suspended():
    kept = big()
    yield
    del kept


def started():
    next(generator := suspended())
    return generator


def cycle():
    ring = [big()]
    ring.append(ring)
    return ring


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: [{"step": i, "values": (big(),)} for i in range(3)], "it[…]"),
        (lambda: [*range(20_000), big()], "it[…]"),
        (cycle, "it[…]"),
        (lambda: SimpleNamespace(inner=SimpleNamespace(x=big()[5:9])), "it"),
        (Slotted, "it"),
        (closure, "it"),
        (started, "it"),
        (lambda: type("Cache", (), {"shared": big(), "__module__": "__main__"}), "it"),
    ],
)
def test_a_holder_is_found_however_it_holds(make, name):
    assert holders({"it": make(), "other": gl.ones(4), "np": sys.modules["numpy"]}) == (name,)


def test_all_who_must_let_go_are_named_but_not_ipythons_aliases():
    x = big()
    assert holders({"_": x, "x": x, "pair": (x, 1), "_3": x}) == ("x", "pair[…]")
    assert holders({"_": x}) == ("_",)


def test_a_running_total_holds_the_graph_of_every_step():
    weight, total = gl.ones(1, requires_grad=True), 0
    for _ in range(3):
        loss = (big() * weight).sum()
        total = total + loss
    assert holders({"loss": loss, "total": total}) == ("autograd graph of total", "autograd graph of loss")


def test_a_captured_step_holds_its_own_memory_and_its_result_does_not():
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 8))
    optimizer, x = optim.SGD(model.parameters(), 0.1), gl.ones(256, 64)

    @gl.capture
    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(4):
        loss = step()
    places = gl.memory_report(variables={"loss": loss, "model": model, "step": step}).places
    assert sum(place.bytes for place in places if "loss" in place.holders) <= 256
    assert max(place.largest for place in places if place.holders == ("step",)) >= 4 * 256 * 512


def test_a_models_weights_are_its_own_though_its_optimiser_has_them_too():
    model = nn.Sequential(nn.Sequential(nn.Linear(COUNT, 1, bias=False)))
    model.optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(big()[None]).sum().backward()
    model.optimizer.step()
    places = gl.memory_report(variables={"model": model}).places
    named = {name for place in places if place.largest == 4 * COUNT for name in place.holders}
    assert named == {"model", "gradients of model", "optimizer of model"}


def test_the_last_error_holds_the_locals_of_its_frames(monkeypatch):
    def fails():
        activations = big()
        raise ValueError(activations.shape)

    with pytest.raises(ValueError) as caught:
        fails()
    monkeypatch.setattr(sys, "last_value", caught.value, raising=False)
    assert holders({}) == ("the last error's traceback",)


def test_a_module_of_the_users_is_named_with_its_variable(monkeypatch):
    module = ModuleType("helpers")
    module.__file__, module.cache = "/home/me/helpers.py", {"key": big()}
    monkeypatch.setitem(sys.modules, "helpers", module)
    assert holders({"helpers": module}) == ("helpers.cache[…]",)


def test_looking_runs_none_of_the_users_code():
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    touchy = Touchy()
    touchy.x = big()
    assert holders({"touchy": touchy}) == ("touchy",)
