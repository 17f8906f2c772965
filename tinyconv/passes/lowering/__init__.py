"""The `lower_to_loops` pass, which turns the graph IR into the loop IR.

`kernels.py` gives one kernel of the graph its loop nests. `module.py` does so for every kernel, and
lists the calls and the values that pass between them. `steps.py` lowers branches and loops.
"""
