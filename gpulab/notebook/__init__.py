"""Magics, widgets and figures: thin views of what `gpulab.inspect` computes."""
