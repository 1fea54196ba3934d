"""Training a graph: layers, optimisers, `fit`, checkpoints and MPI."""
