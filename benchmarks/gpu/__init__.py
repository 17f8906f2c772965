"""Everything that needs a GPU, and the fit that uses its timings."""
