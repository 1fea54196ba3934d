"""Running a compiled program: buffer assignment, and native kernels back to back."""
