"""Activations, normalisation, dropout and losses."""
