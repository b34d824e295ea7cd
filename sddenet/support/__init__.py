"""What any part may need: checks, errors, text, files, signals, ranks and the progress bar."""
