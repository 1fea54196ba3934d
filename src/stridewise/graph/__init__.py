"""Recording ops: gradients, graphs, their execution and their storage."""
