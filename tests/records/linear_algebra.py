"""NumPy's linear algebra, judged by NumPy. Arguments are kept well conditioned, and results free of arbitrary signs."""

from dataclasses import replace

import numpy as np

from harness import Bad, Case, Floats
from records.arrays import record


def small(*shape):
    return Floats(shape, -0.25, 0.25)


def spread(x):
    """`x` with a diagonal added that keeps its singular values apart, and away from 0."""
    steps = np.arange(x.shape[-2], like=x)[:, None]
    return x + np.where(steps == np.arange(x.shape[-1], like=x), 2 * steps + 1.5, 0).astype(x.dtype)


def projectors(columns):
    """They do not change with the phase of a column."""
    return columns[..., :, None, :] * np.conj(columns[..., None, :, :])


def solve(a, b):
    return np.linalg.solve(spread(a), b)


def inv(a):
    return np.linalg.inv(spread(a))


def cholesky(a, **options):
    return np.linalg.cholesky(spread(a), **options)


def slogdet(a):
    return tuple(np.linalg.slogdet(-spread(a)))


def eigh(a, **options):
    values, vectors = np.linalg.eigh(spread(a), **options)
    return values, projectors(vectors)


def eigvalsh(a):
    return np.linalg.eigvalsh(spread(a))


def svd(a, **options):
    u, s, vh = np.linalg.svd(spread(a), **options)
    k, v = min(a.shape[-2:]), vh.mT
    results = [s, u[..., :, None, :k] * v[..., None, :, :k], projectors(u[..., :k])]
    return results + [projectors(side[..., k:]).sum(-1) for side in (u, v) if side.shape[-1] > k]


def svdvals(a):
    return np.linalg.svdvals(spread(a))


def pinv(a):
    return np.linalg.pinv(spread(a))


def lstsq(a, b):
    return np.linalg.lstsq(spread(a), b)


def on_lapack(*args, **options):
    return replace(record(*args, **options), cpu_only=True)


SQUARES = [Case(small(1, 1)), Case(small(3, 3)), Case(small(2, 2, 2))]
OBLONGS = [Case(small(4, 2)), Case(small(2, 2, 3)), Case(small(3, 3))]
NOT_SQUARE = Bad(Case(small(2, 3)), "square matrix")
V, M, T = Floats((3,)), Floats((2, 3)), Floats((2, 4, 3))

RECORDS = [
    on_lapack(
        solve,
        [
            Case(small(3, 3), V),
            Case(small(2, 3, 3), V),
            Case(small(3, 3), Floats((2, 3, 2))),
            Case(small(1, 1, 2, 2), Floats((3, 2, 1))),
            Case(small(2, 1, 2, 2), Floats((3, 2, 1))),
        ],
        Bad(Case(small(2, 2), V), "b needs 2 rows"),
    ),
    on_lapack(inv, SQUARES, NOT_SQUARE),
    on_lapack(cholesky, [*SQUARES, Case(small(3, 3), upper=True)], NOT_SQUARE),
    on_lapack(slogdet, SQUARES, NOT_SQUARE),
    on_lapack(eigh, [*SQUARES, Case(small(3, 3), UPLO="U")], NOT_SQUARE),
    on_lapack(eigvalsh, SQUARES),
    on_lapack(svd, [*OBLONGS, Case(small(4, 2), full_matrices=False), Case(small(2, 3), full_matrices=False)]),
    on_lapack(svdvals, OBLONGS),
    on_lapack(pinv, OBLONGS),
    on_lapack(
        lstsq,
        [Case(small(3, 2), V), Case(small(3, 2), Floats((3, 2))), Case(small(2, 3), M), Case(small(3, 3), V)],
        Bad(Case(small(2, 2), V), r"must be \(m, n\)"),
    ),
    record(np.inner, [Case(V, V), Case(M, T), Case(Floats(()), M)], Bad(Case(M, Floats((2,))), "equal sizes")),
    record(np.vdot, [Case(V, V), Case(M, Floats((3, 2)))], Bad(Case(M, V), "as many elements")),
    record(np.kron, [Case(V, V), Case(M, T), Case(T, V), Case(Floats(()), V)]),
    record(
        np.cross,
        [Case(V, V), Case(T, V, axisc=0), Case(Floats((3, 2)), M, axisa=0), Case(Floats((3, 2)), V, axis=0)],
        Bad(Case(V, Floats((4,))), "3 elements"),
    ),
]
