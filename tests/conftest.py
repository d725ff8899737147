import pytest
import torch
from hypothesis import HealthCheck, settings

import gpulab as gl

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    gl.manual_seed(0)
    torch.manual_seed(0)
