"""The graph IR, the loop IR and what describes, prints, checks and evaluates them."""
