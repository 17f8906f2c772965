"""Ways to check a compiled program."""
