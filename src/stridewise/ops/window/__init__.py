"""Ops that slide a window or sample between cells."""
