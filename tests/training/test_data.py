import copy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab import nn
from gpulab.training import data
from gpulab.training.holdout import hold_out
from tests.helpers import assert_close
from tests.training.subjects import BATCH, classifier, examples, weights

X, Y = examples(BATCH)
TABLE = pd.DataFrame(X, columns=list("abcdefgö")).assign(label=Y)
SHUFFLED = TABLE[[*"öbacdefg", "label"]]


def predictions(model, x):
    return np.concatenate(list(gl.predict(model, x)))


def test_columns_are_matched_by_name_from_a_fit_on():
    model = classifier()
    history = gl.fit(model, TABLE, "label", validation=SHUFFLED.assign(note="text"))
    expected = gl.evaluate(model, X, Y)
    assert history.validation_loss == [expected.loss]
    assert gl.evaluate(copy.deepcopy(model), SHUFFLED, "label") == expected
    assert gl.evaluate(model, [(SHUFFLED.drop(columns="label"), Y)]) == expected
    assert np.array_equal(predictions(model, SHUFFLED), predictions(model, X))
    assert np.array_equal(predictions(nn.Sequential(model, nn.Identity()), SHUFFLED), predictions(model, X))
    with pytest.raises(ValueError, match="9"):  # a fit that never took a step changes nothing
        gl.fit(model, TABLE, Y)
    assert_close(gl.fit(model, SHUFFLED, "label", lr=0).loss, [expected.loss])
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        predictions(model, TABLE.rename(columns={"b": "B"}))

    renamed = TABLE.rename(columns=str.upper)
    gl.fit(model, renamed, "LABEL", lr=0)
    assert gl.evaluate(model, renamed.iloc[:, ::-1], "LABEL") == expected


@pytest.mark.parametrize("form", [tuple, lambda pair: [pair]], ids=["tables", "batches"])
def test_targets_and_batches_are_matched_by_name_too(form):
    x, y = TABLE.drop(columns="label"), TABLE[["a", "b", "c"]]
    history = gl.fit(classifier(), [(x, y)], lr=0, validation=form((x.iloc[:, ::-1], y.iloc[:, ::-1])))
    assert_close(history.validation_loss, history.loss)


def test_lists_are_rows_unless_they_hold_arrays():
    model = classifier()
    expected = predictions(model, X)
    for form in X.tolist(), list(map(tuple, X.tolist())), [X], [(X.tolist(),)]:
        assert np.array_equal(predictions(model, form), expected)


def test_whole_numbers_become_floats_where_the_first_layer_needs_them():
    counts = np.arange(BATCH * 8).reshape(BATCH, 8) % 7
    expected = gl.fit(classifier(), counts.astype(float), Y).loss
    mixed = pd.DataFrame(counts).astype({0: "Int64", 1: "category", 2: np.uint8, 3: object})
    for x in counts, mixed, gl.tensor(counts):
        assert gl.fit(classifier(), x, Y).loss == expected
    images = counts.astype(np.uint8).reshape(BATCH, 2, 4)
    assert gl.fit(nn.Sequential(nn.Sequential(nn.Flatten()), classifier()), [(images, Y)]).loss == pytest.approx(
        expected
    )
    tokens = nn.Sequential(nn.Embedding(7, 1), nn.Flatten(), classifier())
    assert np.array_equal(predictions(tokens, mixed), tokens(gl.tensor(counts)).numpy())


def test_a_model_of_ones_own_gets_whole_numbers_as_they_are_and_advice():
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    with pytest.raises(TypeError, match=r'x\.astype\("float32"\)'):
        gl.fit(Own(8, 3), X.astype(np.uint8), Y)


def with_gap(table, column, value=np.nan, dtype=None):
    table = table.astype({column: dtype or table[column].dtype}).set_axis(range(100, 100 + BATCH))
    table.loc[103, column] = value
    return table


@pytest.mark.parametrize(
    ("given", "place"),
    [
        ((with_gap(TABLE, "ö"), "label"), r"column 'ö', row 3 \(index 103\) of x"),
        ((with_gap(TABLE, "c", None, object), "label"), "column 'c', row 3"),
        ((with_gap(TABLE, "label", pd.NA, "Int64"), "label"), r"column 'label', row 3 \(index 103\) of y"),
        ((with_gap(TABLE, "b").to_numpy()[:, :8], Y), "column 1, row 3 of x"),
        ((lambda: gl.tensor(with_gap(TABLE, "b").to_numpy()), Y), "column 1, row 3 of x"),
        (([*X[1:].tolist(), [None] * 8], Y), "column 0, row 15 of x"),
        (((X, np.full((BATCH, 2, 2), np.nan)), Y), r"row 0 at \[0, 0\] of x\[1\]"),
    ],
)
def test_a_missing_value_is_refused_with_its_column_and_row(given, place):
    model = classifier()
    before = weights(model)
    for call in gl.fit, gl.evaluate:
        with pytest.raises(ValueError, match=f"missing value .* in {place}"):
            call(model, given[0]() if callable(given[0]) else given[0], given[1])
    assert weights(model) == before


@settings(max_examples=30)
@given(st.lists(st.integers(5, 60), min_size=2, max_size=5), st.floats(0.1, 0.9))
def test_each_class_has_its_share_of_the_held_out_examples(sizes, share):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    source = data.make_source(data.reader_for("fit", None), labels, labels, BATCH)
    kept, held = (part.examples for part in hold_out(source, share, False, from_end=False))
    assert sorted([*kept, *held]) == list(range(len(labels)))
    fair = np.array(sizes) * len(held) / len(labels)
    assert np.abs(np.bincount(labels[held], minlength=len(sizes)) - fair).max() <= 1


@pytest.mark.parametrize("resident", [True, False])
def test_data_that_is_sorted_by_class_is_validated_fairly(resident):
    y = np.repeat(np.arange(3), BATCH)
    x = np.eye(8)[y]
    options = {"epochs": 10, "batch_size": BATCH, "lr": 0.05, "validation": 1 / 3, "resident": resident}
    assert gl.fit(classifier(), x, y, **options).validation_accuracy[-1] == 1
    assert gl.fit(classifier(), x, y, shuffle=False, **options).validation_accuracy[-1] == 0  # the last ones
