"""The GPU's cost model, plans and schedules."""
