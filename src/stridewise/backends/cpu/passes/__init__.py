"""Passes for the CPU, and the ops that only they make."""
