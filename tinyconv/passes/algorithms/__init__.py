"""Holds the convolution algorithms. Each is a rewrite into gathers, a contraction and an epilogue.

The planner chooses the algorithm, and one register-tiled schedule then serves every contraction.
Start with `convolution.py`, and with `geometry.py`, which names the axes for all of them.
"""
