"""What runs leave behind, and their files."""
