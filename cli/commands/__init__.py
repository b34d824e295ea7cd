"""One file for each command. Each imports the library only when it runs."""
