"""Files of graphs and arrays, and their format."""
