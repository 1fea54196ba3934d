"""Ops that hold a function: branches, loops and checkpoints."""
