"""Ways to see what a graph costs, what the compiler did with it, and where it went wrong."""
