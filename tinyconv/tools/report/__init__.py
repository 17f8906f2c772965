"""The report, which is one page of HTML."""
