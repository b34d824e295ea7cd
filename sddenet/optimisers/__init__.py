"""From gradients to weights: Adam, SOAP and the schedule of learning rates."""
