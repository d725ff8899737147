from collections import UserDict

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from gpulab.utils.data import DataLoader

RNG = np.random.default_rng(0)
IDS, MASK, LABELS = RNG.integers(0, 5, (12, 3)), RNG.random((12, 3)) < 0.7, RNG.integers(0, 2, 12)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        gl.manual_seed(1)
        self.table = nn.Embedding(5, 2)

    def forward(self, ids, mask, labels=None):
        hidden = self.table(ids) * mask[..., None]
        named = {"hidden": hidden, "logits": hidden.sum(1)}
        return named if labels is None else named | {"loss": F.cross_entropy(named["logits"], labels)}


class TakingADict(Classifier):
    def forward(self, batch):
        return super().forward(**batch)


def in_batches(make):
    return [make(IDS[i : i + 4], MASK[i : i + 4], LABELS[i : i + 4]) for i in range(0, 12, 4)]


EXAMPLES = [{"mask": mask, "ids": ids, "labels": label} for ids, mask, label in zip(IDS, MASK, LABELS, strict=True)]


@pytest.mark.parametrize("kind", [Classifier, TakingADict])
@pytest.mark.parametrize(
    "data",
    [
        (UserDict(mask=MASK, ids=IDS.tolist()), LABELS),
        ({"labels": LABELS, "mask": MASK, "ids": IDS},),
        (in_batches(lambda ids, mask, labels: ({"mask": mask, "ids": ids}, labels)),),
        (DataLoader(EXAMPLES, 4),),
    ],
)
def test_a_dict_trains_as_a_tuple_does(kind, data):
    options = {"epochs": 2, "batch_size": 4, "shuffle": False, "lr": 0.1}
    expected = gl.fit(Classifier(), (IDS, MASK), LABELS, validation=((IDS, MASK), LABELS), **options)
    history = gl.fit(model := kind(), *data, validation=data if len(data) > 1 else data[0], **options)
    assert list(history.loss) == pytest.approx(list(expected.loss), rel=1e-5)
    assert list(history.validation_accuracy) == list(expected.validation_accuracy)
    (first,) = gl.predict(model, {"ids": IDS, "mask": MASK})
    assert gl.evaluate(model, *data).accuracy == pytest.approx((first["logits"].argmax(1) == LABELS).mean())


def test_the_last_batch_is_a_dict_and_a_share_can_be_held_out():
    class Keep(gl.Callback):
        def on_end(self, progress):
            self.batch = progress.last_batch

    gl.fit(Classifier(), {"ids": IDS, "mask": MASK}, LABELS, validation=0.25, shuffle=False, callbacks=[keep := Keep()])
    named, labels = keep.batch
    assert (list(named), named["ids"].tolist(), len(labels)) == (["ids", "mask"], IDS[:9].tolist(), 9)


def test_batches_whose_keys_change_places():
    model, same = lambda a, b: a - b, np.ones((1, 1), np.float32)
    batches = [{"a": same * 3, "b": same}] * 3 + [{"b": same * 3, "a": same}] * 3
    assert [out.item() for out in gl.predict(model, batches)] == [2] * 3 + [-2] * 3
