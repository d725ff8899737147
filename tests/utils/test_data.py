import collections

import numpy as np
import pytest
import torch
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab import nn
from gpulab.runtime import device as runtime
from gpulab.utils import data
from tests.helpers import recorded_steps
from tests.nn.twins import assert_same_facts, given

Pair = collections.namedtuple("Pair", "left right")


def batching(lib, count, batch_size, drop_last):
    data = lib.utils.data
    whole = data.TensorDataset(given(lib, 7, 2, 3), lib.arange(7) + 2**40)
    part = data.Subset(data.Subset(whole, lib.arange(7).flip(0)), range(-count, 0))
    for dataset in (part, part + whole):
        loader = data.DataLoader(dataset, batch_size, drop_last=drop_last)
        yield len(loader), list(loader)


@settings(max_examples=12)
@for_all(st.integers(0, 7), st.integers(1, 8), st.booleans())
def test_batches_are_pytorchs(count, batch_size, drop_last):
    assert_same_facts(batching, count, batch_size, drop_last)


def kinds_of_examples(lib):
    data, tokens, table = lib.utils.data, lib.arange(40)[3:], given(lib, 6, 4)

    class Mine(data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, i):
            views = tokens[i * 2 : i * 2 + 4], tokens[i], table[i + 1], table[:, i % 4], table[i] * 2
            numbers = Pair(i, i / 2), i > 2, np.float32(i), np.full((2, 1), i, np.uint8), torch.full((2,), i)
            return {"views": views, "numbers": numbers, "name": f"n{i}"}

    class Stream(data.IterableDataset):
        def __iter__(self):
            return ((np.full(2, i, np.float32), i) for i in range(5))

    class Doubled(data.TensorDataset):
        def __getitem__(self, i):
            return super().__getitem__(i)[0] * 2

    batches = list(data.DataLoader(Mine(), 3))
    yield batches, batches[0]["numbers"][0].right
    yield list(data.DataLoader(Stream() + Stream(), 4)), list(data.DataLoader(Stream(), None))
    yield list(data.DataLoader(Doubled(table), batch_sampler=[[0, 5], [2]])), list(data.DataLoader(table, 4))
    yield list(data.DataLoader(data.TensorDataset(table), 2, sampler=[4, 0, 0], collate_fn=lambda rows: rows[-1]))
    yield [len(part) for part in data.random_split(range(11), [0.3, 0.3, 0.4])]


def test_kinds_of_examples():
    assert_same_facts(kinds_of_examples)


def test_a_batch_is_a_copy_and_keeps_its_gradient():
    x, learned = gl.ones(4, 2), gl.ones(4, requires_grad=True)
    for dataset in (data.TensorDataset(x, learned), list(zip(x, learned, strict=True))):
        rows, weights = next(iter(data.DataLoader(dataset, 3)))
        rows *= 5
        weights.sum().backward()
    assert (x.sum().item(), learned.grad.tolist()) == (8, [2, 2, 2, 0])


@pytest.mark.parametrize(
    "make", [data.TensorDataset, lambda x: [(row,) for row in x], lambda x: list(x.view(-1)[:-3].split(5))[:-1]]
)
def test_the_work_of_a_batch_does_not_grow_with_its_size(make):
    dataset, counts = make(gl.randn(80, 6)), []
    for size in (4, 64):
        with recorded_steps() as steps:
            batch = next(iter(data.DataLoader(dataset, size, shuffle=True)))  # noqa: F841  (held, so that it is made)
        counts.append(len(steps))
    assert 0 < counts[0] == counts[1] <= 4


def test_work_does_not_pile_up_in_a_loop_that_reads_nothing():
    total, waiting = gl.zeros(()), []
    for (x,) in data.DataLoader(data.TensorDataset(gl.ones(12)), 2):
        total += x.sum()
        waiting.append(len(runtime.current().stream.pending))
    assert len(set(waiting[1:])) == 1 and total.item() == 12


def test_shuffling_follows_the_seed_or_the_generator():
    def orders(generator=None):
        loader = data.DataLoader(data.TensorDataset(gl.arange(20)), 8, True, generator=generator, num_workers=4)
        return [gl.cat([x for (x,) in loader]).tolist() for _ in range(2)]

    first, own = orders(), orders(gl.Generator().manual_seed(5))
    assert first[0] != first[1] and sorted(first[0]) == sorted(first[1]) == list(range(20))
    gl.manual_seed(0)
    assert orders(gl.Generator().manual_seed(5)) == own != first == orders()


def test_random_samplers():
    parts = data.random_split(range(10, 20), [7, 3])
    assert sorted([*parts[0], *parts[1]]) == list(range(10, 20)) != [*parts[0], *parts[1]]
    assert sorted(data.SubsetRandomSampler(gl.tensor([9, 4, 6]))) == [4, 6, 9]
    assert np.bincount(list(data.RandomSampler(range(4), num_samples=8))).tolist() == [2] * 4
    assert next(iter(data.RandomSampler(range(4), True, 10**12))) in range(4)
    drawn = list(data.WeightedRandomSampler(gl.tensor([0.0, 3.0, 1.0]), 4000))
    assert np.bincount(drawn) / 4000 == pytest.approx([0, 0.75, 0.25], abs=0.03)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.TensorDataset(gl.ones(3), gl.ones(4)), r"shapes are \[\(3,\), \(4,\)\]"),
        (lambda: data.DataLoader([1], 0), "batch_size must be"),
        (lambda: data.DataLoader([1], shuffle=True, sampler=[0]), "only one of"),
        (lambda: data.DataLoader([], shuffle=True), "empty"),
        (lambda: data.DataLoader([1], shuffle=True, generator=torch.Generator()), r"gl\.Generator, got torch"),
        (lambda: data.random_split(range(5), [2, 2]), "add up to the 5 examples"),
        (lambda: list(data.DataLoader([gl.ones(2), gl.ones(3)], 2)), "pad_sequence"),
        (lambda: list(data.DataLoader([None], 2)), "holds a NoneType"),
        (lambda: gl.fit(nn.Linear(1, 1), data.TensorDataset(gl.ones(3, 1))), "pass DataLoader"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def trained(*arguments, **options):
    gl.manual_seed(1)
    return list(gl.fit(nn.Linear(3, 1), *arguments, **options).loss)


def test_fit_takes_a_loader_as_it_takes_its_arrays():
    x, y = gl.randn(11, 3), gl.randn(11, 1)
    part = data.Subset(data.TensorDataset(x, y), range(1, 11))
    loader = data.DataLoader(part, 4, shuffle=True, drop_last=True)
    assert trained(loader, epochs=2, validation=loader) == trained(x[1:], y[1:], epochs=2, batch_size=4, drop_last=True)
    one_by_one = trained(data.DataLoader(list(part), 4), epochs=2)
    assert one_by_one == pytest.approx(trained(data.DataLoader(part, 4), epochs=2), rel=1e-5)


def test_fit_resumes_inside_a_shuffled_epoch(tmp_path):
    loader = data.DataLoader(list(zip(gl.randn(12, 3), gl.randn(12, 1), strict=True)), 3, shuffle=True)
    whole = trained(loader, steps=10)
    trained(loader, steps=6, checkpoint=tmp_path)
    assert trained(loader, steps=10, checkpoint=tmp_path) == whole
