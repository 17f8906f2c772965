"""Turns generated code into something to call. `backend.py` is what the rest of tinyconv sees."""
