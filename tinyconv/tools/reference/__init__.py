"""The independent reference, which evaluates graphs with torch and shares no code with the passes.

graphs.py walks a graph, with the help of layers.py and elementwise.py. formulas.py evaluates the
ops that have no counterpart in torch, and rounding.py measures what a narrow precision costs.
"""
