"""Transforms of the loop IR, which know loops and indices and nothing about any op.

Start with `schedule.py`: each of its steps calls one transform in the modules beside it. Three
passes that need no schedule are here too: `vectorize`, `memory`, and `row_sweeps`, an analysis.
"""
