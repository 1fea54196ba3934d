"""Passes for the CPU. `backends.cpu.compilation` gives their order, and docs/optimisation.md describes each."""
