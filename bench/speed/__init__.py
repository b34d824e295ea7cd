"""How long steps and commands take."""
