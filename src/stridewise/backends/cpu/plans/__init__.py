"""From an optimised program to its executables on the CPU.

A `Planner` lowers each step once, into a `ShapeFunction`. For each new size, that gives the kernels of a
`CpuExecutable`, which runs them in an arena that a `BufferAssignment` lays out.
"""
