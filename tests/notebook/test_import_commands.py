import pytest
from IPython.core.error import UsageError

import gpulab as gl
from tests.importing.architectures import bert


def test_the_magics_take_an_imported_model_and_its_dict(shell, capsys):
    theirs, _, batch = bert()
    shell.push({"theirs": theirs, "batch": batch})
    with pytest.raises(UsageError, match="%gpulab import net theirs"):
        shell.run("%gpulab grads theirs batch")
    with pytest.raises(UsageError, match="theirs is in use"):
        shell.run("%gpulab import theirs theirs batch")
    shell.run("%%gpulab profile --no-roofline\ntheirs(**batch);")
    assert "cannot see inside theirs" in capsys.readouterr().err
    for line, shown in [
        ("import net theirs batch", "BertForMaskedLM"),
        ("compare theirs", "They agree"),
        ("summary --no-time", "bert.encoder.layer.0.attention.self.query"),
        ("grads net batch", "bert.embeddings"),
        ("train batch --steps 4 --lr 0.01 --no-dashboard", "4 steps"),
        ("compare theirs batch --no-gradients", "part at bert.embeddings.word_embeddings"),
    ]:
        shell.run(f"%gpulab {line}")
        assert shown in capsys.readouterr().out, line
    assert ("activation", "bert.encoder.layer.0.output") in list(gl.Inspection(shell.user_ns["net"]).contents)
