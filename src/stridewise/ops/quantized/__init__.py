"""Small integers that stand for real numbers, and exact products of them."""
