"""What the Makefile runs to build and check gpulab. None of it is in the wheel."""
