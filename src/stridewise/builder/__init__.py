"""The named nodes of a graph: building, naming, differentiating and summarising them."""
