"""The independent reference: graphs and formulas evaluated by torch."""
