"""Tools that work on a graph or a compiled program. The compiler needs none of them.

analysis/    costs, receptive fields, precision and the profile
checking/    `compare`, and blame for the pass that made a result wrong
reference/   the independent reference that `compare` uses, in torch
transforms/  `grad`, `quantize`, `parse` and `opt`, which each make new IR
display/     dumps and tables, for a terminal or a notebook
report/      the page of HTML that gathers all of these
templates/   the HTML of display/ and report/
"""
