"""What a user states: a problem or a PDE, its delays, parameters, random inputs and risk criterion."""
