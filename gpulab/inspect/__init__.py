"""Statistics, profiles and anomaly reports, as plain data. `gpulab.notebook` draws them."""
