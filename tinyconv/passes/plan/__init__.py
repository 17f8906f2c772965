"""The cost model, and the choices of algorithm and tiling that it makes."""
