"""Functions made from functions, on nests of arrays."""
