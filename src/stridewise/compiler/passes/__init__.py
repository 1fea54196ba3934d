"""Passes that need no device. Each takes a program and gives a new one that computes the same."""
