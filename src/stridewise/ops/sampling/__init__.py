"""Reading images between their cells, and the ops that rest on that."""
