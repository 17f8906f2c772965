"""Shows stages and results as plain text, in a terminal and in a notebook."""
