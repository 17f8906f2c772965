"""Measures graphs and programs: costs, receptive fields, time, precision and differences."""
