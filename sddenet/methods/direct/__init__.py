"""The global method: one network, trained on the cost of whole paths."""
