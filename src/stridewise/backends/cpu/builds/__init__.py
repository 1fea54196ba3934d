"""The native core: one compiled module for each instruction set."""
