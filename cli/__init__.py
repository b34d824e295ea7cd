"""The `sddenet` command: parse, call the library, report."""
