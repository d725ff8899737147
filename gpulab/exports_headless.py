"""Names for `gpulab`."""

from gpulab.runs.comparing import open_runs
from gpulab.runs.record import open_run
from gpulab.runs.recorder import record, run_folder
from gpulab.runs.sweeps import sweep
from gpulab.training.callbacks import Callback
from gpulab.training.checkpoints import CheckpointError
from gpulab.training.files import FormatError, load, save
from gpulab.training.fit import fit
from gpulab.training.history import History
from gpulab.training.inference import evaluate, predict
