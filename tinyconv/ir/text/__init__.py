"""Both IRs as text."""
