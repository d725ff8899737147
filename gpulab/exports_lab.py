"""Names for `gpulab`."""

from gpulab.building.export import export
from gpulab.building.net import Net
from gpulab.building.source import BlockError
from gpulab.extension import load_ipython_extension
from gpulab.inspect.devices import device_report
from gpulab.inspect.summary import summary
