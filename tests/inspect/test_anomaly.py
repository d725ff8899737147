import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from tests.helpers import poison_free_memory, weaker_device

NAN, INF = float("nan"), float("inf")


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def caught(work, **options):
    with pytest.raises(gl.AnomalyError) as raised, gl.detect_anomaly(**options):
        work()
    return raised.value.report


def state(model):
    return {name: x.numpy() for name, x in model.state_dict().items()}


def trainer(model, optimizer, loss=F.mse_loss):
    @gl.capture
    def step(x, y):
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        return value

    return step


def test_forward_names_the_op_layer_line_inputs_and_glsl():
    model = nn.Sequential(nn.Identity(), Root(), nn.Linear(4, 2))
    x = gl.ones(3, 4)
    x[2, 1] = -4
    report = caught(lambda: model(x * 2).sum())
    assert (report.name, report.layer, report.phase, report.step) == ("sqrt", "1", "forward", 1)
    assert report.code == "return x.sqrt()" and report.line.startswith("test_anomaly.py:")
    assert report.example == "sqrt(-8) = NaN" and "op_sqrt" in report.glsl and "void main" in report.source
    assert (report.inputs[0].statistics.shape, report.inputs[0].statistics.minimum) == ((3, 4), -8)
    assert (report.output.statistics.nans, report.output.worst.index) == (1, (2, 1))
    assert [(link.name, link.worst.value) for link in report.trail] == [("mul", -8), ("input of mul", -4)]
    assert "sqrt made NaN at step 1, in the forward pass of layer 1" in str(report)


def test_backward_is_blamed_on_the_forward_line_and_the_weights_stay():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(), Root())
    before, step = state(model), trainer(model, optim.AdamW(model.parameters()))
    report = caught(lambda: step(gl.zeros(3, 4), gl.ones(3, 4)))
    assert (report.phase, report.layer, report.code) == ("backward", "2", "return x.sqrt()")
    np.testing.assert_equal(state(model), before)


@pytest.mark.parametrize("start", [1, 5, 7])
def test_a_late_step_of_a_captured_loop(start):
    def run(steps, spoiled):
        gl.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1))
        step = trainer(model, optim.AdamW(model.parameters()))

        def loop():
            for number in range(1, steps + 1):
                step(gl.full((3, 4), NAN if number == spoiled else 1.0), gl.ones(3, 4))

        return model, step, loop

    model, step, loop = run(9, 7)
    report = caught(loop, start=start)
    assert (report.step, report.layer) == (7, "0") and "passed on NaN" in report.headline
    assert (step.traces > 0) == (start > 1)
    healthy, _, loop = run(6, None)
    loop()
    for name, expected in state(healthy).items():
        np.testing.assert_allclose(state(model)[name], expected, rtol=0, atol=0 if start == 7 else 1e-6)


def test_starting_too_late_says_so():
    model = nn.Linear(4, 4)
    step = trainer(model, optim.SGD(model.parameters(), 0.1))
    x = gl.full((3, 4), NAN)
    assert "start earlier" in caught(lambda: [step(x, x) for _ in range(4)], start=3).hint
    with pytest.warns(UserWarning, match="watched nothing.* 1 were made"), gl.detect_anomaly(start=9):
        step(x, x)
    with pytest.raises(ValueError, match="counted from 1"), gl.detect_anomaly(start=0):
        pass


def test_an_update_that_overflows_is_taken_back():
    weight = nn.Parameter(gl.ones(5))
    optimizer = optim.SGD([weight], 1e30, momentum=0.9)
    report = caught(lambda: ((weight * 1e20).sum().backward(), optimizer.step()))
    assert report.phase == "optimizer" and weight.tolist() == [1] * 5


def test_an_update_by_hand_and_running_statistics_stay_clean():
    model = nn.Sequential(Root(), nn.BatchNorm1d(4))
    floats = {name: x for name, x in state(model).items() if x.dtype.kind == "f"}

    def step():
        model(-gl.ones(6, 4)).sum().backward()
        with gl.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad

    assert caught(step).name == "sqrt"
    np.testing.assert_equal({name: state(model)[name] for name in floats}, floats)


def test_the_trail_leads_past_batch_norm_to_the_data():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Root())

    def work():
        x = gl.randn(6, 4)
        x[4, 2] = 900
        model(x)

    last = caught(work).trail[-1]
    assert (last.worst.index, last.worst.value) == ((4, 2), 900)


def test_masks_are_no_alarm():
    poison_free_memory()
    scores = gl.randn(5, 5).requires_grad_()
    hidden = gl.ones(5, 5).triu(1) > 0
    q = gl.randn(1, 2, 5, 8).requires_grad_()
    with gl.detect_anomaly():
        mask = gl.zeros(5, 5).masked_fill(hidden, -INF)
        F.cross_entropy((scores + mask) * 0.5, gl.zeros(5, dtype=gl.int32)).backward()
        scores.masked_fill(hidden, -INF).softmax(1)[:, 0].sum().backward()
        F.scaled_dot_product_attention(q, q, q, attn_mask=mask).sum().backward()
    assert scores.grad.isfinite().all().item()
    assert caught(lambda: mask * 0).example == "mul(-inf, 0) = NaN"
    assert caught(lambda: F.cross_entropy(scores + mask, gl.full((5,), 4))).output.statistics.positive_infinities


def test_infinities_can_be_let_pass():
    assert caught(lambda: gl.full((3,), 100.0).exp()).example == "exp(100) = +inf"
    assert caught(lambda: gl.full((3,), 1e5).half()).output.statistics.positive_infinities == 3
    assert caught(lambda: gl.full((3,), 100.0).exp() * 0, infinities=False).name == "mul"


def test_an_overflow_that_loss_scaling_handles_is_no_alarm():
    model = nn.Linear(4, 4)
    before, optimizer = state(model), optim.SGD(model.parameters(), 0.1)
    with gl.detect_anomaly():
        with gl.autocast(dtype=gl.float16):
            loss = model(gl.ones(3, 4)).float().sum() * 1e4
        loss.backward()
        optimizer.step()
    np.testing.assert_equal(state(model), before)


def test_fit_stops_with_the_batch_that_failed():
    x, y = np.ones((40, 4), np.float32), np.ones((40, 4), np.float32)
    x[29, 3] = 1e30
    model, recorder = nn.Linear(4, 4), gl.GradientRecorder(snapshot_bytes=0, share=1e9)
    report = caught(lambda: gl.fit(model, x, y, batch_size=8, shuffle=False, callbacks=[recorder]), start=2)
    assert report.step == 4 and report.output.worst.index[0] == 5
    assert model.weight.isfinite().all().item()
    assert [finding.kind for finding in gl.gradient_report(model, recorder=recorder).findings] == ["non-finite"]
    assert gl.Inspection(model).contents["activation", "input"][5, 3].item() == pytest.approx(1e30)


@pytest.mark.filterwarnings("ignore:.*runs plainly")
def test_a_late_start_sees_a_captured_step_that_cannot_be_replayed():
    model, log = nn.Linear(2, 2), []
    optimizer = optim.SGD(model.parameters(), 0.1)

    @gl.capture
    def step(x):
        optimizer.zero_grad()
        log.append(len(log))
        model(x).sum().backward()
        optimizer.step()

    batches = [gl.ones(1, 2), gl.full((1, 2), float("nan")), gl.ones(1, 2)]
    assert caught(lambda: [step(x) for x in batches], start=2).step == 2
    assert model.weight.isfinite().all().item()


def test_a_fit_that_halts_by_itself_leaves_its_batch_too():
    x, y = np.ones((80, 4), np.float32), np.ones((80, 4), np.float32)
    x[29, 3] = 1e30
    model, recorder = nn.Linear(4, 4), gl.GradientRecorder()
    with pytest.raises(FloatingPointError, match="step 4"):
        gl.fit(model, x, y, batch_size=8, shuffle=False, callbacks=[recorder])
    report = gl.gradient_report(model, recorder=recorder)
    assert report.samples[-1].batch[0].maximum == pytest.approx(1e30) and report.findings[0].kind == "non-finite"


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["neg", "exp", "log", "sqrt", "reciprocal"]), min_size=1, max_size=6), st.booleans())
def test_the_first_bad_op_of_any_chain(names, negative):
    start = np.array([1.5, 3, 7], np.float32) * (-1 if negative else 1)
    values, first = start, None
    with np.errstate(all="ignore"):
        for position, name in enumerate(names):
            values = getattr(np, name.replace("neg", "negative"))(values)
            first = position if first is None and not np.isfinite(values).all() else first

    def chain():
        x = gl.tensor(start)
        for name in names:
            x = getattr(x, name)()

    if first is None:
        with gl.detect_anomaly():
            chain()
    else:
        report = caught(chain)
        assert report.name == names[first] and [link.name for link in report.trail[:first]] == names[:first][::-1]


def test_it_leaves_nothing_behind_and_nests():
    def work():
        with gl.detect_anomaly():
            (-gl.ones(1 << 16) * 2).log()

    caught(work, start=5)
    gc.collect()
    baseline = gl.memory_stats()
    report = caught(work)
    gc.collect()
    assert (gl.memory_stats() - baseline).live == 0 and report.name == "log"
    assert (-gl.ones(3)).log().isnan().all().item()


def test_on_a_weak_device():
    with weaker_device(binding_bytes=1 << 15, threads=128, without=["subgroups"]):
        x = gl.ones(150, 201)
        x[149, 7] = -1
        assert caught(x.log).example == "log(-1) = NaN"


def adversaries(spoiled, whose, captured):
    """Two networks of one size take turns. In iteration `spoiled`, the turn of network `whose` meets a NaN."""
    models = [nn.Linear(4, 4), nn.Linear(4, 4)]
    optimizers = [optim.AdamW(model.parameters()) for model in models]

    def turn_of(model, optimizer):
        def turn(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return gl.capture(turn) if captured == "each" else turn

    first, second = map(turn_of, models, optimizers)

    def both(*batches):
        first(batches[0])
        second(batches[1])

    both = gl.capture(both) if captured == "both" else both
    for iteration in range(1, 9):
        both(*(gl.full((3, 4), NAN if (iteration, number) == (spoiled, whose) else 1.0) for number in range(2)))


@pytest.mark.parametrize("captured", ["neither", "each", "both"])
@pytest.mark.parametrize("whose", [0, 1])
@pytest.mark.parametrize(("start", "spoiled"), [(1, 1), (2, 2), (4, 7), (7, 7)])
def test_two_optimisers_share_a_step(start, spoiled, whose, captured):
    report = caught(lambda: adversaries(spoiled, whose, captured), start=start)
    assert (report.step, report.name) == (spoiled, "linear")


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("bad", [NAN, 0.0, 1e30], ids=["forward", "backward", "overflow"])
def test_the_next_clean_step_takes_up_nothing_of_the_failed_one(bad, set_to_none, clip):
    def run(*values):
        gl.manual_seed(0)
        model, scale = nn.Linear(4, 4, bias=False), nn.Parameter(gl.ones(4))
        parameters = [model.weight, scale]
        optimizer = optim.SGD(parameters, 0.1, momentum=0.9)

        def step(value):
            (model(gl.full((3, 4), value)) * scale).square().sum().sqrt().backward()
            if clip:
                nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none)

        for value in values:
            step(value) if value == 1 else caught(lambda value=value: step(value))
        return [x.numpy() for x in parameters]

    np.testing.assert_equal(run(1.0, bad, 1.0), run(1.0, 1.0))


def test_good_gradients_that_were_accumulated_stay():
    weight = nn.Parameter(gl.ones(3))
    caught(lambda: [(weight * value).sum().backward() for value in (2.0, 3.0, NAN, 7.0)])
    assert weight.grad.tolist() == [5, 5, 5]
    optimizer = optim.SGD([weight], 1e38)
    assert caught(optimizer.step).phase == "optimizer" and weight.grad is None


def test_a_loop_of_ones_own_leaves_the_batch_that_failed():
    class Masked(nn.Linear):
        def forward(self, x, gain, *, mask):
            return super().forward(x) * gain * mask

    model, batches, targets = Masked(4, 2), gl.randn(5, 3, 4), gl.ones(5, 3, 2)
    optimizer = optim.SGD(model.parameters(), 0.1)
    targets[3, 1, 0] = NAN

    def loop(count):
        x = gl.zeros(3, 4)
        for batch, y in zip(batches[:count], targets[:count], strict=True):
            x.copy_(batch)
            optimizer.zero_grad()
            ((model(x, 2, mask=gl.ones(2)) - y) ** 2).mean().backward()
            optimizer.step()

    assert caught(lambda: loop(5), start=3).step == 4
    look = gl.Inspection(model)
    assert look.contents["activation", "input"].tolist() == batches[3].tolist()
    assert look.key == ("activation gradient", "output") and "step that failed" in str(look)
    assert look.contents["activation gradient", "output"].isnan().numpy().nonzero() == ([1], [0])
    assert [finding.kind for finding in gl.gradient_report(model).findings] == ["non-finite"]
    loop(1)  # the gradients that were kept are those of other weights now
    report = gl.gradient_report(model)
    assert not report.findings and "random direction" in report.caveat
    batches[1, 2, 3] = INF
    caught(lambda: loop(5))
    assert gl.Inspection(model).key == ("activation", "input")


class Squaring(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @gl.no_grad()
    def step(self):
        for x in self.param_groups[0]["params"]:
            x.sub_(1e-3 * x.grad * x.grad)


def in_place(parameters):
    with gl.no_grad():
        for x in parameters:
            x -= 1e-3 * x.grad * x.grad


def by_assignment(parameters):
    for x in parameters:
        x.data = x.data - 1e-3 * x.grad * x.grad


@pytest.mark.parametrize("update", [in_place, by_assignment, lambda parameters: Squaring(parameters).step()])
def test_an_update_of_ones_own_is_counted_and_taken_back_whole(update):
    model, before = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3)), []

    def loop():
        for step in range(1, 5):
            model.zero_grad()
            for _ in range(2):
                (model(gl.randn(2, 6)).sum() + (step == 3) * 1e30 * model[1].weight[2, 1]).backward()
            before.append(state(model))
            update(model.parameters())

    report = caught(loop)
    assert (report.phase, report.step, report.output.worst.index) == ("optimizer", 3, (2, 1))
    np.testing.assert_equal(state(model), before[2])
    assert all(x.grad is None for x in model.parameters())


def test_passes_that_accumulate_or_prepare_a_penalty_are_no_steps():
    model = nn.Linear(3, 1, bias=False)

    def penalties():
        for scale in (1, 1, 0):
            x = gl.ones(2, 3, requires_grad=True)
            (slope,) = gl.autograd.grad(model(x).sum(), x, create_graph=True)
            (slope * scale).square().sum().sqrt().backward()

    assert caught(penalties).step == 3
    optimizer = optim.SGD(model.parameters(), 0.1)
    assert caught(lambda: (penalties(), optimizer.step())).step == 1


def test_a_gradient_hook_is_blamed_on_its_own_line():
    def hook(gradient):
        return (gradient - 2).sqrt()

    y = gl.ones(3, requires_grad=True) * 2
    y.register_hook(hook)
    report = caught(lambda: y.sum().backward())
    assert (report.phase, report.code) == ("backward", "return (gradient - 2).sqrt()")
