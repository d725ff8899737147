import copy

import pytest

from gpulab import nn
from gpulab.training.notes import notes_of

SETUP = """
import pandas as pd
gl.manual_seed(0)
x = np.random.default_rng(0).standard_normal((16, 8))
y = x[:, :3].argmax(1)
net = nn.Sequential(nn.Linear(8, 12, activation="relu"), nn.Linear(12, 3))
"""
TRAIN = "%gpulab train net x y --epochs 4 --schedule cosine --no-dashboard"


@pytest.fixture
def net(shell):
    shell.run(SETUP)
    return shell.user_ns["net"]


def test_nothing_of_the_models_own_is_replaced(shell):
    shell.run(f"""{SETUP}
class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.optimizer = net, "mine"

    def forward(self, x):
        return self.history(x)

    def loss_function(self):
        return "mine too"

own = Own()
""")
    own = shell.user_ns["own"]
    for _ in range(2):
        shell.run("%gpulab train own x y --no-dashboard --no-gradients")
    assert isinstance(own.history, nn.Sequential)
    assert (own.optimizer, own.loss_function(), len(own.last_batch)) == ("mine", "mine too", 2)
    assert len(notes_of(own).history.loss) == 2


def test_training_goes_on_until_the_weights_are_replaced(shell, net):
    initial = copy.deepcopy(net).state_dict()
    shell.run(TRAIN)
    first, recorder = net.history, net.gradient_history
    shell.run(TRAIN)
    assert (net.history.loss[:4], net.history.epoch_ends) == (first.loss, list(range(1, 9)))
    assert net.gradient_history is recorder and recorder.step == 8
    net.load_state_dict(initial)
    shell.run(TRAIN)
    assert len(net.history.loss) == 4


def test_an_interrupted_cell_ends_as_an_unbroken_one_would(shell, net):
    def batches(epoch):
        if epoch == 2 and interrupts:
            raise interrupts.pop()
        return [(shell.user_ns["x"], shell.user_ns["y"])]

    interrupts, twin = [KeyboardInterrupt()], copy.deepcopy(net)
    shell.push({"batches": batches, "twin": twin})
    cell = "%gpulab train {} batches --steps 5 --schedule cosine --no-dashboard --no-gradients"
    with pytest.raises(KeyboardInterrupt, match="after 2 steps"):
        shell.run(cell.format("net"))
    for name in ("net", "twin"):
        shell.run(cell.format(name))
    assert net.history == twin.history


def test_a_nan_leaves_its_batch_for_the_inspectors(shell, net):
    shell.run("bad = x.copy()\nbad[3, 1] = np.nan")
    with pytest.raises(FloatingPointError, match=r"step 2 .* column 1, row 3"):
        shell.run("%gpulab train net [(x, y), (bad, y), (x, y)] --no-dashboard")
    assert len(net.history.loss) == 1
    assert net.last_batch[0].isnan().sum().item() == 1


def test_the_target_may_be_a_columns_name(shell, net):
    shell.run("table = pd.DataFrame(x).assign(target=y)")
    shell.run('%gpulab train net table "target" --validation table.iloc[:, ::-1] --lr 0 --no-dashboard')
    assert net.history.validation_loss == pytest.approx(net.history.loss)


def test_the_cell_takes_up_its_checkpoint_but_takes_back_no_later_training(shell, net, tmp_path):
    for _ in range(2):
        shell.run(f"{TRAIN} --checkpoint {tmp_path}/run")
    assert len(net.history.loss) == 4
    shell.run(TRAIN)
    with pytest.raises(Exception, match="trained or changed after"):
        shell.run(f"{TRAIN} --checkpoint {tmp_path}/run")
    assert len(net.history.loss) == 8
