"""RNNs, LSTMs and GRUs."""
