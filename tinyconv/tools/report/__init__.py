"""Writes the report, which is one page of HTML. `page.py` gathers the figures of the others."""
