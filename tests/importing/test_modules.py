"""An imported model as an ordinary module: its state, other inputs, hooks, replaced layers, capture and errors."""

import copy
import inspect
import pickle
import random

import pytest
import torch
from torch import nn

import gpulab as gl
from tests.helpers import assert_close
from tests.importing.architectures import TEXT, check_same, hugging_face, stirred, tokens


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.tap, self.norm = nn.Linear(4, 4), nn.Identity(), nn.BatchNorm1d(4)

    def forward(self, x, *, scale=1.0):
        return {"sum": x + self.tap(self.norm(self.inner(x))) * scale / x.shape[0], "scale": scale}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(4, 4)
        self.head.weight = self.blocks[0].inner.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("offset", torch.arange(4.0), persistent=False)
        self.labels = ["a", "b"]

    def features(self, x):
        for block in self.blocks:
            x = block(x, scale=2.0)["sum"]
        return x + self.offset.sin()

    def forward(self, x):
        return self.head(self.features(x))


class Function(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def imported(theirs, *args):
    return gl.from_torch(theirs, args), theirs


@pytest.fixture
def pair():
    return imported(stirred(Model()), torch.randn(5, 4))


def test_it_keeps_the_state_and_leaves_the_original_alone(pair):
    ours, theirs = pair
    assert list(ours.state_dict()) == list(theirs.state_dict()) and "offset" in dict(ours.named_buffers())
    assert ours.head.weight is ours.blocks[0].inner.weight and not ours.head.bias.requires_grad
    assert type(ours.head) is gl.nn.Linear and ours.labels == ["a", "b"]
    x, untouched = torch.randn(5, 4), copy.deepcopy(theirs)
    ours(x).square().sum().backward()
    gl.optim.SGD(ours.parameters(), 0.1).step()
    assert all(torch.equal(a, b) for a, b in zip(*(m.state_dict().values() for m in (theirs, untouched)), strict=True))
    theirs.blocks[1] = nn.Identity()
    untouched.load_state_dict({name: torch.as_tensor(x.numpy()) for name, x in ours.state_dict().items()})
    check_same(ours.eval(), untouched.eval(), (x,))
    assert_close(ours.features(x), untouched.features(x))


def test_other_sizes_cost_one_more_export_and_follow_the_models_branches():
    def branching(self, x):
        x = self.layer(x) / x.shape[1]
        return x[:, ::2].sum(1) if x.shape[1] > 6 else x.reshape(x.shape[0] * x.shape[1], 4)

    ours, theirs = imported(Function(branching, layer=nn.Linear(4, 4)), torch.randn(2, 3, 4))
    for batch, length, exports in [(2, 3, 1), (3, 4, 2), (5, 6, 2), (2, 7, 3), (4, 10, 3), (1, 9, 4), (3, 5, 4)]:
        assert_close(ours(x := torch.randn(batch, length, 4)), theirs(x))
        assert ours._gl_programs.exports == exports


def test_hooks_see_and_replace_what_they_do_in_pytorch(pair):
    seen = []
    for model in pair:
        block = model.blocks[1]
        block.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] * 3,), kwargs), with_kwargs=True)
        block.inner.register_forward_pre_hook(lambda _, args: args[0] + 1)  # and not the residual
        block.tap.register_forward_hook(lambda _, args, out: out * 0.5)
        block.register_forward_hook(lambda _, args, out: seen.append((list(out), out["scale"])))
        model.blocks[0].register_forward_pre_hook(lambda _, args, kwargs: (args, {"scale": -1.0}), with_kwargs=True)
    check_same(*pair, (torch.randn(5, 4),))
    assert seen == [(["sum", "scale"], 2.0)] * 2


def test_layers_can_be_called_alone_replaced_and_removed(pair):
    ours, theirs = pair
    x = torch.randn(5, 4)
    check_same(ours.blocks[1], theirs.blocks[1], (x,), {"scale": 3.0})
    for model, library in ((ours, gl), (theirs, torch)):

        class Doubled(library.nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner

            def forward(self, x, scale):
                return {"sum": self.inner(x, scale=scale)["sum"] * 2, "scale": scale}

        del model.blocks[0]
        model.blocks[0] = Doubled(model.blocks[0])
        model.head = library.nn.Linear(4, 7)
    ours.head.load_state_dict(theirs.head.state_dict())
    check_same(ours, theirs, (x,))


def test_a_kernel_takes_a_layers_place(pair):
    ours, theirs = pair
    ours.blocks[0].tap = gl.Kernel("input float x[m][n]; output float y[m][n]; y[i] = 2 * x[i];")
    theirs.blocks[0].tap = Function(lambda self, x: 2 * x)
    with gl.no_grad():
        assert_close(ours(x := torch.randn(5, 4)), theirs(x))


def test_a_hook_that_changes_a_shape_is_refused_where_the_code_computes_on_it(pair):
    pair[0].blocks[0].tap.register_forward_hook(lambda _, args, out: out[:1])
    with pytest.raises(gl.FromTorchError, match=r"blocks.0.tap, at .*test_modules.py.*\(1, 4\).*\(5, 4\)"):
        pair[0](torch.randn(5, 4))


def test_copies_are_apart_and_need_no_export(pair):
    ours, theirs = pair
    copied = copy.deepcopy(ours)
    ours.offset.zero_()
    check_same(copied, theirs, (torch.randn(5, 4),))
    assert copied._gl_programs.exports == 0
    check_same(pickle.loads(pickle.dumps(copied)), theirs, (torch.randn(5, 4),))


def test_a_captured_step_trains_as_pytorch_does_and_follows_changes(pair):
    def step_for(model, optimizer):
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    ours, theirs = pair
    captured = gl.capture(step_for(ours, gl.optim.SGD(ours.parameters(), 0.01)))
    plain = step_for(theirs, torch.optim.SGD(theirs.parameters(), 0.01))
    for number in range(9):
        for model in pair:
            if number == 3:
                model.offset.mul_(2)
            model.train(number < 6)
        assert_close(captured(x := torch.randn(6, 4)), plain(x), 1e-4)
    assert (captured.traces, captured.replays) == (3, 6)


def test_a_buffer_that_a_captured_step_changes_is_no_constant():
    ours, _ = imported(
        Function(lambda self, x: x + self.count.square(), count=nn.Buffer(torch.zeros(2))), torch.ones(2)
    )
    step = gl.capture(lambda x: (ours.count.add_(1), ours(x))[1])
    assert [step(gl.zeros(2)).tolist()[0] for _ in range(5)] == [1, 4, 9, 16, 25]


def test_the_models_own_updates_of_its_state_happen():
    def updating(self, x):
        with torch.no_grad():
            self.total[1:] += x[1:]
        self.mean = 0.5 * self.mean + x.detach()
        self.is_started = True
        return x * self.mean + self.total

    theirs = Function(updating, total=nn.Buffer(torch.zeros(3)), mean=nn.Buffer(torch.ones(3)), is_started=False)
    ours, _ = imported(theirs, torch.randn(3))
    for _ in range(3):
        check_same(ours, theirs, (torch.randn(3),))
    assert ours.is_started


def test_results_are_the_callers_own_whatever_device_the_source_names():
    ours = gl.from_torch(
        Function(lambda self, x: (x.cuda().clone(), torch.ones(2, device="cuda").to("cuda:1"))), gl.ones(2)
    )
    first, second = ours(x := gl.ones(2)), ours(x)
    for result in first:
        result.zero_()
    assert [each.tolist() for each in (x, *second, *ours(x))] == [[1, 1]] * 5


def test_the_nan_hunt_passes_over_a_table_and_stops_at_the_models_line():
    function = lambda self, x: (x + torch.arange(2).log().clamp(min=0)).sqrt()  # noqa: E731
    ours = gl.from_torch(nn.Sequential(Function(function)), torch.ones(2))
    expected = rf"sqrt .* layer 0\s+test_modules.py:{function.__code__.co_firstlineno}"
    with pytest.raises(gl.AnomalyError, match=expected), gl.detect_anomaly():
        ours(-gl.ones(2)).numpy()


def test_dropout_follows_the_mode():
    ours, _ = imported(Function(lambda self, x: nn.functional.dropout(x, 0.5, self.training)), torch.ones(400))
    assert set(ours(gl.ones(400)).tolist()) == {0, 2} and not ours(gl.ones(400)).equal(ours(gl.ones(400)))
    assert set(ours.eval()(gl.ones(400)).tolist()) == {1}


def test_an_autograd_function_keeps_its_backward():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x, factor):
            context.save_for_backward(x)
            context.factor = factor
            return x

        @staticmethod
        def backward(context, g):
            return -context.factor * g * context.saved_tensors[0].cos(), None

    apply, x = Reversed.apply, torch.randn(3, 4)
    check_same(*imported(Function(lambda self, x: apply(self.layer(x), 2.0) * 3, layer=nn.Linear(4, 4)), x), (x,))


def test_a_language_model_takes_a_dict_and_its_own_cache_and_runs_under_autocast():
    theirs, ids = stirred(hugging_face("LlamaForCausalLM", **TEXT)).eval(), tokens()
    ours = gl.from_torch(theirs, {"input_ids": ids})
    with torch.no_grad(), gl.no_grad():
        wanted, cache = theirs(ids).logits, ours({"input_ids": ids[:, :4]}).past_key_values
        for place in (4, 5):
            assert_close(ours(ids[:, place, None], past_key_values=cache).logits[:, 0], wanted[:, place], 1e-4)
        with gl.autocast():
            logits = ours(input_ids=ids).logits
    assert logits.dtype is not gl.float32 and ours.get_input_embeddings() is ours.model.embed_tokens
    assert_close(logits, wanted, 3e-2)


def test_a_dispatch_names_the_pytorch_layer_and_line(pair):
    with gl.profile() as measured:
        pair[0](torch.randn(5, 4)).sum().backward()
        gl.synchronize()
    line = inspect.getsourcelines(Block.forward)[1] + 1
    found = {(row.layer, row.phase) for row in measured.rows if row.origin[:2] == (__file__, line)}
    assert {("blocks.1.inner", "forward"), ("blocks.1.inner", "backward")} <= found


def test_unsupported_ops_are_listed_together():
    inner = Function(lambda self, x: torch.linalg.eigvalsh(x))
    theirs = Function(lambda self, x: torch.fft.fft(self.inner(x)).real + x.lgamma(), inner=inner)
    line = inspect.currentframe().f_lineno
    with pytest.raises(gl.FromTorchError) as caught:
        gl.from_torch(theirs, (torch.eye(3),))
    for op, layer, place in (
        ("eig", "layer inner", line - 2),
        ("fft", "itself", line - 1),
        ("lgamma", "itself", line - 1),
    ):
        assert f"{layer}, at {__file__}:{place}" in str(caught.value).partition(op)[2].splitlines()[1]


@pytest.mark.parametrize("function", [lambda self, x: x if x.sum() > 0 else -x, lambda self, x: x * x.numpy()[0]])
def test_a_branch_on_values_is_refused_with_its_line(function, capfd):
    with pytest.raises(gl.FromTorchError, match=rf"layer 0, at .*:{function.__code__.co_firstlineno}: .*values"):
        gl.from_torch(nn.Sequential(Function(function)), torch.ones(2))
    assert capfd.readouterr() == ("", "")


def test_a_random_number_from_the_host_is_refused():
    with pytest.raises(gl.FromTorchError, match="drawn from `random`"):
        gl.from_torch(Function(lambda self, x: x * random.random()), torch.ones(2))


def test_bad_input_is_explained(pair):
    with pytest.raises(TypeError, match=r"expected a torch.nn.Module, got .*ReLU"):
        gl.from_torch(gl.nn.ReLU())
    with pytest.raises(gl.FromTorchError, match="weight has no shape yet"):
        gl.from_torch(nn.LazyLinear(3), torch.ones(2))
    with pytest.raises(gl.FromTorchError, match=r"in layer blocks.0.inner, at .*PyTorch raised"):
        pair[0](torch.randn(5, 3))
    with pytest.raises(gl.FromTorchError, match="features takes no tensor"):
        pair[0].features("a folder")
    pair[0].labels = ["c"]
    with pytest.raises(gl.FromTorchError, match=r"Model.labels was assigned"):
        pair[0](torch.randn(5, 4))
