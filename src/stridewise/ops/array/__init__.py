"""Ops that make arrays or move their elements."""
