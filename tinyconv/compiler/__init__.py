"""Options, and a compiled graph that knows no tool."""
