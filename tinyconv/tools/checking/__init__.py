"""Compares a program with the reference, and finds the pass that made it differ."""
