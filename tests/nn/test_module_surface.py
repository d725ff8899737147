"""Each case is one function of the library, and must give the same facts in gpulab as in PyTorch."""

import copy
import inspect
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab import nn
from tests.helpers import assert_close
from tests.nn.twins import assert_same_facts, filled, given

pytestmark = pytest.mark.filterwarnings("ignore:(Full backward hook is firing|Using a non-full backward hook)")


def tree(lib):
    nn = lib.nn
    model = nn.Sequential(OrderedDict(body=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), head=nn.Linear(4, 2)))
    model.register_parameter("scale", nn.Parameter(lib.ones(1)))
    model.mask, model.cache = nn.Buffer(lib.ones(2)), nn.Buffer(lib.zeros(2), persistent=False)
    return filled(lib, model)


def finding_members(lib):
    model = tree(lib)
    yield model.get_submodule("") is model, model.get_submodule("body.1") is model.body[1]
    yield model.get_parameter("body.0.bias"), model.get_buffer("body.1.running_var"), model.get_buffer("cache")
    for find, name in [("submodule", "body.7"), ("submodule", "scale"), ("parameter", "mask"), ("buffer", "scale")]:
        with pytest.raises(AttributeError):
            getattr(model, f"get_{find}")(name)
    model.set_submodule("body.1", lib.nn.Tanh())
    yield [name for name, _ in model.named_parameters("net")], [name for name, _ in model.named_buffers(prefix="net")]
    yield [name for name, _ in model.named_modules(prefix="net")], list(model.state_dict(prefix="net."))
    yield model.state_dict(keep_vars=True)["scale"] is model.scale


def private_tables(lib):
    model = tree(lib)
    yield list(model._modules), list(model._parameters), list(model._buffers), len(model.body._modules.items())
    model.body._modules["1"] = lib.nn.Identity()
    model._buffers["cache"] = lib.ones(5)
    weight = model.head._parameters.pop("weight")
    model.head.weight = weight * 2
    yield list(model.state_dict()), model.cache, model(given(lib, 5, 3))
    for name in ("a.b", "", "train"):
        with pytest.raises(KeyError):
            model.add_module(name, lib.nn.ReLU())


def own_names(lib):
    class Mine(lib.nn.Module):
        def __init__(self):
            self.early = 3
            super().__init__()
            self.path, self._layers = lib.nn.Linear(2, 2), lib.nn.ModuleList([lib.nn.Linear(2, 2)])
            self._name, self._parent, self._place, self._revision = "mine", 1, 2, "first"

        def forward(self, x):
            return self._layers[0](self.path(x)) * self.early

    model = copy.deepcopy(filled(lib, lib.nn.Sequential(Mine())))
    yield list(model.state_dict()), model(given(lib, 3, 2)), model[0]._name, model[0]._parent, model[0]._revision


def containers(lib):
    nn = lib.nn
    model = nn.Module()
    model.listed = nn.ParameterList([lib.ones(2), nn.Parameter(lib.zeros(3))]).append(lib.ones(1))
    model.named = nn.ParameterDict({"b": lib.ones(2), "a": nn.Parameter(lib.zeros(1))})
    model.named["c"] = nn.Parameter(lib.ones(4))
    model.rest = nn.ModuleList(nn.Linear(1, size) for size in (1, 2, 3))[1:]
    model.rest += [nn.Linear(1, 4)]
    model.chain = nn.Sequential(nn.ReLU(), nn.Linear(1, 5)) + nn.Sequential(nn.Linear(5, 6))
    model.heads = nn.ModuleDict([["x", nn.Linear(1, 7)], ["y", nn.ReLU()]])
    model.heads.update({"z": nn.Linear(1, 8)})
    yield type(model.heads.pop("y")).__name__, type(model.chain.pop(0)).__name__, "x" in model.heads, "a" in model.named
    yield [(name, tuple(x.shape)) for name, x in model.named_parameters()], list(model.heads.keys())
    yield len(model.listed[1:]), model.listed[-1], list(model.named), model.named.get("d"), len(model.named)
    yield [layer.out_features for layer in reversed(model.rest)]
    gaps = nn.ModuleList([None, nn.ReLU(), None]).append(nn.Tanh())
    del gaps[1]
    yield [type(layer).__name__ for layer in (*gaps, *gaps[1:], gaps[2])], len(list(gaps.children()))


def forward_hooks(lib):
    class Scale(lib.nn.Module):
        def forward(self, x, by=1):
            return x * (1 / by)

    layer, seen = Scale(), []
    layer.register_forward_pre_hook(lambda m, args: args[0] + 1)
    layer.register_forward_pre_hook(lambda m, a, k: ((a[0] * 3,), {"by": k["by"] * 2}), with_kwargs=True, prepend=True)
    layer.register_forward_hook(lambda m, args, kwargs, out: out + kwargs["by"], with_kwargs=True)
    layer.register_forward_hook(lambda m, args, out: seen.append(out is None), always_call=True)
    with layer.register_forward_hook(lambda m, args, out: out**2, prepend=True):
        yield layer(given(lib, 3), by=2)
    yield layer(given(lib, 3), by=2)
    with pytest.raises(ZeroDivisionError):
        layer(given(lib, 3), by=0)
    yield seen


def backward_hooks(lib):
    class Pair(lib.nn.Module):
        def forward(self, a, count, b, c):
            return a * b * count, "text", a + c, b * 2

    first, pair, seen = filled(lib, lib.nn.Linear(3, 3)), Pair(), []
    for layer in (first, pair):
        layer.register_full_backward_hook(lambda m, inputs, outputs: seen.append((inputs, outputs)))
    pair.register_full_backward_hook(lambda m, g, _: (g[0] + g[2], None, g[2] * 5, None), prepend=True)
    pair.register_full_backward_pre_hook(lambda m, g: (g[0] * 2, *g[1:]))
    b = given(lib, 2, 3).requires_grad_()
    product, _, total, _ = pair(first(given(lib, 2, 3)), 2, b, given(lib, 3))
    (product * total).sum().backward(retain_graph=True)
    yield seen, b.grad, first.weight.grad
    seen.clear()
    (product.square() + total).sum().backward()
    yield seen, b.grad


def guided_backpropagation(lib):
    model = filled(lib, lib.nn.Sequential(lib.nn.Linear(3, 8), lib.nn.ReLU(inplace=True), lib.nn.Linear(8, 1)))
    model[1].register_backward_hook(lambda m, grad_input, grad_output: (grad_input[0].clamp(min=0),))
    x = given(lib, 4, 3).requires_grad_()
    model(x).sum().backward()
    yield x.grad


def conversions(lib):
    model = tree(lib)
    model(given(lib, 5, 3)).sum().backward()
    yield model.to("cpu").to(lib.device("cpu"), non_blocking=True).cpu() is model
    for target in [(lib.float16,), (lib.ones(1),), ("cpu", lib.bfloat16)]:
        model.to(*target)
        yield [str(x.dtype).split(".")[1] for x in (*model.state_dict().values(), model.head.bias.grad)]
    with pytest.raises(TypeError):
        model.to(lib.int64)
    with pytest.raises(RuntimeError):
        model.load_state_dict({})
    yield repr(model.load_state_dict(tree(lib).state_dict(), assign=True)), model.head.weight


def vectors(lib):
    model = tree(lib)
    vector = lib.nn.utils.parameters_to_vector(model.parameters())
    vector.square().sum().backward()
    lib.nn.utils.vector_to_parameters(vector.detach().flip(0), model.parameters())
    yield vector, model.head.bias.grad, list(model.parameters())


def padding(lib):
    rnn, parts = lib.nn.utils.rnn, [given(lib, length, 2).requires_grad_() for length in (3, 0, 5, 1)]
    yield rnn.pad_sequence(parts, True, -1.5, "left"), rnn.pad_sequence([lib.tensor([2**40]), lib.tensor([1, 2])])
    padded = rnn.pad_sequence(parts)
    (padded * given(lib, *padded.shape)).sum().backward()
    yield padded, parts[0].grad, parts[2].grad, rnn.unpad_sequence(padded.detach(), lib.tensor([3, 0, 5, 1]))


CASES = finding_members, private_tables, own_names, containers, forward_hooks, backward_hooks, guided_backpropagation


@pytest.mark.parametrize("case", [*CASES, conversions, vectors, padding])
def test_as_in_pytorch(case):
    assert_same_facts(case)


def test_module_takes_no_name_that_pytorchs_leaves_free():
    assert {name for name in set(dir(nn.Module())) - set(dir(torch.nn.Module())) if name[:4] != "_gl_"} == set()


def test_keywords_are_pytorchs():
    for name, method in vars(nn.Module).items():
        if inspect.isfunction(method) and name[0] != "_" and name not in ("to", "type", "forward"):
            theirs = set(inspect.signature(getattr(torch.nn.Module, name)).parameters) - {"args"}
            assert theirs <= set(inspect.signature(method).parameters), name


def test_a_call_takes_arrays_and_pytorchs_tensors():
    class Mine(nn.Module):
        def forward(self, x, *, shift, names):
            return x.flatten(1) + shift, names

    out, names = Mine()(np.ones((2, 1, 3)), shift=torch.arange(3), names=np.array(["a"]))
    assert out.tolist() == [[1, 2, 3]] * 2 and isinstance(names, np.ndarray)


def test_errors_say_what_to_write():
    with pytest.raises(AttributeError, match=r"Linear has no 'double'.*\.float\(\)"):
        nn.Linear(1, 1).cuda().double()
    with pytest.raises(TypeError, match=r"gpulab Module, got torch\.nn\.modules\.activation\.ReLU"):
        nn.Sequential(torch.nn.ReLU())


def test_a_slice_that_is_kept_names_its_layers():
    model = nn.Module()
    model.features = nn.Sequential(nn.ReLU(), nn.Linear(2, 2), nn.Tanh())[1:]
    assert [layer.path for layer in model.features] == ["features.1", "features.2"]


def test_backward_hooks_see_gradients_without_the_loss_scale():
    layer, seen = nn.Linear(4, 4), []
    layer.register_full_backward_hook(lambda m, g, out: seen.append(out[0]) or (g[0].clamp(-0.25, 0.25),))
    x = gl.randn(8, 4, requires_grad=True)
    with gl.autocast(dtype=gl.float16):
        loss = layer(x).float().mean()
    loss.backward()
    assert_close(seen[0], np.full((8, 4), 1 / 32))
    assert_close(x.grad, np.tile(layer.weight.numpy().sum(0) / 32, (8, 1)), 4e-3)


def test_a_captured_step_follows_its_backward_hooks():
    layer, x = nn.Linear(2, 1), gl.ones(1, 2)

    @gl.capture
    def gradient(x):
        layer.zero_grad()
        layer(x).sum().backward()
        return layer.bias.grad.clone()

    found = [gradient(x).item() for _ in range(2)]
    with layer.register_full_backward_pre_hook(lambda m, g: (g[0] * 3,)):
        found += [gradient(x).item() for _ in range(2)]
    assert [*found, gradient(x).item()] == [1, 1, 3, 3, 1] and gradient.replays >= 2


def test_hooks_and_buffers_outlive_a_copy():
    model = tree(gl)
    model.head.register_forward_hook(doubled, with_kwargs=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(twin.state_dict()) == list(model.state_dict())
        assert_close(twin(x := gl.randn(4, 3)), model(x))


def doubled(module, args, kwargs, out):
    return out * 2


def test_a_captured_step_sees_its_containers_change():
    weights, layers = nn.ParameterList([gl.ones(1)]), nn.ModuleList([None, nn.Identity()])
    step = gl.capture(lambda x: sum(weights) * sum(layer(x) for layer in layers if layer is not None))
    found, x = [], gl.ones(1)
    for change in (list, lambda: weights.append(x * 2), lambda: layers.__setitem__(0, nn.ReLU()), weights.pop):
        change()
        found += [step(x).item() for _ in range(2)]
    assert found == [1, 1, 3, 3, 6, 6, 2, 2] and step.replays >= 4
