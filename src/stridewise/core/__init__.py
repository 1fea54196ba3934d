"""Geometry, shapes and the op protocol. Nothing here imports from the layers above."""
