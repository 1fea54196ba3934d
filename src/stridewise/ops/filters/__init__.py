"""Filters of bare arrays, which read past the ends as a border says."""
