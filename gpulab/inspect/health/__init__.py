"""Whether a network's gradients and units are healthy."""
