"""Each module here has a list `RECORDS`, which enrols its ops in test_ops.py."""
