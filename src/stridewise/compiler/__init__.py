"""Turns a traced function into something that runs. Start reading at `runner`, and then `compilation`.

1. A `Computation` is the function with its stored arrays. It becomes a `Program`: steps over numbered values (slots).
2. A `Compilation` runs the passes once for all sizes. It splits off the steps that depend on no feed, and `Weights`
   computes and caches their results.
3. For each set of feed shapes, the compilation makes an `Executable`, which the manual calls a plan.

`bodies` compiles the functions inside branches and loops, and `segments` splits a program in which values decide sizes.
A device adds its own passes and executables by subclassing `Compilation`, as `backends.cpu.compilation` does.
"""
