"""Holds the passes that rewrite the graph IR. `rewriter.py` has the loop that they run in."""
