"""Tools that make one graph or program from another: `grad`, `quantize`, `parse` and `opt`."""
