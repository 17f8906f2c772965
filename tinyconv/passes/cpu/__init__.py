"""The CPU's cost model, plans, schedules and own loop passes."""
