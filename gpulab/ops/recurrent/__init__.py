"""RNNs and LSTMs."""
