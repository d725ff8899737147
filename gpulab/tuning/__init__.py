"""How a kernel is fitted to a device: its candidates, the one chooser, stored measurements and the shipped model."""
