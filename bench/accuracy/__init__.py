"""How near each method comes to known answers."""
