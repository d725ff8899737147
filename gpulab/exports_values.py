"""The names that the inspectors of values add to `gl`."""

from gpulab.inspect import showing as _showing
from gpulab.inspect.anomaly import detect_anomaly
from gpulab.inspect.anomaly_report import AnomalyError
from gpulab.inspect.gradients import GradientRecorder, gradient_report
from gpulab.inspect.inspection import Inspection
from gpulab.inspect.statistics import describe
