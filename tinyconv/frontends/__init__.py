"""Ways to make a graph: builder functions and importers."""
