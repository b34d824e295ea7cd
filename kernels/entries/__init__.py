"""What an engine launches on each target."""
