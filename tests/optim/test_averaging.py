import pytest

import gpulab as gl
from tests.nn.twins import assert_same_facts, filled, given


def averaging(lib, kind):
    swa = lib.optim.swa_utils
    model = filled(lib, lib.nn.Sequential(lib.nn.Linear(2, 3), lib.nn.BatchNorm1d(3)))
    options = {"mean": {}, "avg_fn": {kind: swa.get_ema_avg_fn(0.7)}}
    averaged = swa.AveragedModel(model, **options.get(kind, {kind: swa.get_ema_multi_avg_fn(0.7), "use_buffers": True}))
    update = gl.capture(averaged.update_parameters) if lib is gl else averaged.update_parameters
    for step in range(4):
        model[0].weight.data.add_(model(given(lib, 4, 2, seed=step)).detach().std())
        update(model)
    assert lib is not gl or update.replays == 3
    yield {name: x for name, x in averaged.state_dict().items() if "tracked" not in name}
    swa.update_bn([(given(lib, 4, 2, seed=seed), 0) for seed in range(2)], averaged.eval())
    yield averaged(given(lib, 4, 2)), averaged.training, averaged.module[1].momentum


@pytest.mark.parametrize("kind", ["mean", "avg_fn", "multi_avg_fn"])
def test_as_in_pytorch(kind):
    assert_same_facts(averaging, kind)
