"""Linear systems and the factorisations of matrices, on NumPy's LAPACK and in double precision."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array, Kernel
from stridewise.core.dims import Size, differ, known, maximum, minimum
from stridewise.core.dtypes import FLOAT64, INT32, float_result, is_complex, part_dtype, widest
from stridewise.core.facts import Valid
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted, positions
from stridewise.ops.array.reshape import expand_dims, reshape
from stridewise.ops.general import GeneralOp, broadcast_shapes, check_same_dtype, common_dtype
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.linalg import check_square
from stridewise.ops.math.matmul import matmul
from stridewise.ops.math.reduce import sum_

_EPSILON = float(np.finfo(FLOAT64).eps)


class MatrixOp(GeneralOp):
    """An op on each matrix of a stack."""

    takes_stacks = True
    takes_complex = True

    flops_per_cube: ClassVar[float]

    def plain_kernel(self, xp: ModuleType, *inputs: Spec) -> Kernel:
        if xp is not np:
            raise TypeError(f"{self.label}: runs only on the CPU; move the arrays there with array.get()")
        return super().plain_kernel(xp, *inputs)

    def compute(self, xp: ModuleType, *matrices: Array) -> Any:
        return self.apply(*(x.astype(widest(x.dtype), copy=False) for x in matrices))

    def apply(self, *matrices: Any) -> Any:
        raise NotImplementedError

    def flops(self, x: Spec, *others: Spec) -> int:
        shape = known(x.shape)
        return int(self.flops_per_cube * math.prod(shape) * min(shape[-2:]))


@register("solve")
class Solve(MatrixOp):
    """(a[..., n, n], b[..., n, k]) of one dtype -> x, for which a @ x is b"""

    linear_in = ((1,),)
    flops_per_cube = 2 / 3

    def infer(self, a: Spec, b: Spec) -> Spec:
        check_square(self.name, a)
        if b.ndim < 2 or differ(a.shape[-1], b.shape[-2]):
            raise ValueError(f"solve: a has shape {a.shape}, so b needs {a.shape[-1]} rows, but has shape {b.shape}")
        batch = broadcast_shapes("solve, on the batch axes", a.shape[:-2], b.shape[:-2])
        return Spec((*batch, *b.shape[-2:]), float_result(check_same_dtype(self.name, a, b)))

    def apply(self, a: Array, b: Array) -> Array:
        if b.ndim == 2 or math.prod(a.shape[:-2]) != 1 or not b.size:
            return np.linalg.solve(a, b)
        # With one matrix, the batch is only more columns, and one factorisation serves it all.
        columns = np.moveaxis(b, -2, 0)
        x = np.linalg.solve(a.reshape(a.shape[-2:]), columns.reshape(len(columns), -1)).reshape(columns.shape)
        return np.array(np.moveaxis(x, 0, -2), order="C", ndmin=a.ndim)

    def grad(self, wanted: Sequence[bool], dx: Value, x: Value, a: Value, b: Value) -> list[Value | None]:
        db = self(_adjoint(cast(a, dx.dtype)), dx)
        return [-matmul(db, _adjoint(x)) if wanted[0] else None, db]

    def flops(self, x: Spec, *others: Spec) -> int:
        return super().flops(x) + 2 * math.prod(known((*self.infer(x, *others).shape, x.shape[-1])))


@register("cholesky")
class Cholesky(MatrixOp):
    """x[..., n, n] -> the lower factor of the Hermitian matrix that has the lower triangle of x"""

    flops_per_cube = 1 / 3

    def infer(self, x: Spec) -> Spec:
        check_square(self.name, x)
        return Spec(x.shape, float_result(x.dtype))

    def apply(self, x: Array) -> Array:
        return np.linalg.cholesky(x)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        # Murray, "Differentiation of the Cholesky decomposition", 2016.
        upper = _adjoint(y)
        inner = _lower_half(matmul(upper, dy))
        return [_onto_lower(Solve()(upper, _adjoint(Solve()(upper, inner))))]


@register("slogdet")
class LogDet(MatrixOp):
    """x[..., n, n] -> (the determinant's sign or phase, the logarithm of its size)"""

    flops_per_cube = 2 / 3

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        check_square(self.name, x)
        return Spec(x.shape[:-2], dtype := float_result(x.dtype)), Spec(x.shape[:-2], part_dtype(dtype))

    def apply(self, x: Array) -> Any:
        return np.linalg.slogdet(x)

    def grad(self, wanted: Sequence[bool], dys: Any, ys: Any, x: Value) -> list[Value | None]:
        dsign, factor = dys
        if dsign is not None and is_complex(x.dtype):
            turn = (product := dsign * np.conj(ys[0])) - np.real(product)
            factor = turn if factor is None else factor + turn
        return [None if factor is None else expand_dims(factor, (-2, -1)) * _adjoint(_inv(x))]


@register("eigh")
class Eigh(MatrixOp):
    """x[..., n, n] -> (values, vectors) of the Hermitian matrix that has the lower triangle of x"""

    flops_per_cube = 9

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        check_square(self.name, x)
        return Spec(x.shape[:-1], part_dtype(dtype := float_result(x.dtype))), Spec(x.shape, dtype)

    def apply(self, x: Array) -> Any:
        return np.linalg.eigh(x)

    def grad(self, wanted: Sequence[bool], dys: Any, ys: Any, x: Value) -> list[Value | None]:
        (dvalues, dvectors), (values, vectors) = dys, ys
        terms = [] if dvalues is None else [_as_diagonal(dvalues)]
        if dvectors is not None:
            terms.append(_over_gaps(matmul(_adjoint(vectors), dvectors), values))
        return [_onto_lower(matmul(matmul(vectors, sum(terms[1:], terms[0])), _adjoint(vectors)))]


@register("svd")
class Svd(MatrixOp):
    """x[..., m, n] -> (u, s, vh). With `is_full`, u and vh are square."""

    is_full: bool = False

    flops_per_cube = 20

    def infer(self, x: Spec) -> tuple[Spec, Spec, Spec]:
        _check_matrices(self.name, x)
        (*batch, m, n), dtype = x.shape, float_result(x.dtype)
        k = minimum(m, n)
        u, vh = ((m, m), (n, n)) if self.is_full else ((m, k), (k, n))
        return Spec((*batch, *u), dtype), Spec((*batch, k), part_dtype(dtype)), Spec((*batch, *vh), dtype)

    def apply(self, x: Array) -> Any:
        return np.linalg.svd(x, self.is_full)

    def grad(self, wanted: Sequence[bool], dys: Any, ys: Any, x: Value) -> list[Value | None]:
        (du, ds, dvh), (u, s, vh), k = dys, ys, ys[1].shape[-1]
        left, right = (u[..., :k], _adjoint(vh)[..., :k]) if self.is_full else (u, _adjoint(vh))
        terms = [] if ds is None else [matmul(left * expand_dims(ds, -2), _adjoint(right))]
        if du is not None:
            terms.append(matmul(_through_vectors(du, u, s), _adjoint(right)))
        if dvh is not None:
            terms.append(matmul(left, _adjoint(_through_vectors(_adjoint(dvh), _adjoint(vh), s))))
        return [sum(terms[1:], terms[0])]


@register("spectrum")
class Spectrum(MatrixOp):
    """x -> the values of `Svd`, or if `is_hermitian` of `Eigh`, which cost far less without their vectors"""

    is_hermitian: bool = False

    flops_per_cube = 4

    @property
    def label(self) -> str:
        return "eigvalsh" if self.is_hermitian else "svdvals"

    def infer(self, x: Spec) -> Spec:
        return Eigh().infer(x)[0] if self.is_hermitian else Svd().infer(x)[1]

    def apply(self, x: Array) -> Array:
        return np.linalg.eigvalsh(x) if self.is_hermitian else np.linalg.svdvals(x)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        whole, dys = (Eigh(), (dy, None)) if self.is_hermitian else (Svd(), (None, dy, None))
        return whole.grad(wanted, dys, whole(x), x)


def _through_vectors(du: Value, u: Value, s: Value) -> Value:
    """The gradient that the left singular vectors pass to the matrix, times the right ones (Townsend, 2016)."""
    k, row = s.shape[-1], expand_dims(s, -2)
    has_spare = u.shape[-1] != k
    own, down = (u[..., :k], du[..., :k]) if has_spare else (u, du)
    inner = matmul(_adjoint(own), down)
    skew = inner - _adjoint(inner)
    turn = _over_gaps(skew, s * s) * row
    if is_complex(u.dtype):  # Each side takes half of the phase that a pair of vectors shares.
        turn = turn + where(_eye(k, s), skew / (4 * row), 0)
    if u.shape[-2] == k:
        return matmul(own, turn)
    outside = down - matmul(own, inner)
    if has_spare:  # The spare vectors move only as far as they must to stay orthogonal to the others.
        outside = outside - matmul(u[..., k:], matmul(_adjoint(du[..., k:]), own))
    return matmul(own, turn) + outside / row


@register("pinv")
class Pinv(MatrixOp):
    """x[..., m, n] -> the pseudo-inverse. Singular values up to `cutoff` times the largest count as 0.

    None stands for the rounding of a double, times the longer side.
    """

    cutoff: Annotated[float | None, Valid("be at least 0", lambda cutoff, _: cutoff is None or cutoff >= 0)] = None

    flops_per_cube = 22

    def infer(self, x: Spec) -> Spec:
        _check_matrices(self.name, x)
        return Spec((*x.shape[:-2], x.shape[-1], x.shape[-2]), float_result(x.dtype))

    def apply(self, x: Array) -> Array:
        return np.linalg.pinv(x, _EPSILON * max(x.shape[-2:]) if self.cutoff is None else self.cutoff)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        # At a constant rank (Golub and Pereyra, 1973). No product is square in the longer side.
        if isinstance(m := x.shape[-2], int) and isinstance(n := x.shape[-1], int) and m < n:
            return [_adjoint(self.grad(wanted, _adjoint(dy), _adjoint(y), _adjoint(x))[0])]
        yh, dyh = _adjoint(y), _adjoint(dy)
        tall, wide = matmul(dyh, matmul(y, yh)), matmul(yh, matmul(y, dyh))
        return [tall - matmul(x, matmul(y, tall)) + wide - matmul(wide, matmul(y, x)) - matmul(yh, matmul(dy, yh))]


def _check_matrices(op: str, x: Spec) -> None:
    if x.ndim < 2:
        raise ValueError(f"{op}: needs at least two axes, but the shape is {x.shape}")


def _adjoint(x: Value) -> Value:
    return np.conj(x.mT) if is_complex(x.dtype) else x.mT


def _eye(size: Size, like: Value) -> Value:
    return expand_dims(steps := positions(size, like), 1) == steps


def _as_diagonal(values: Value) -> Value:
    return where(_eye(values.shape[-1], values), expand_dims(values, -2), 0)


def _over_gaps(x: Value, values: Value) -> Value:
    """x[i, j] / (values[j] - values[i]), and 0 on the diagonal."""
    is_diagonal = _eye(values.shape[-1], values)
    return where(is_diagonal, 0, x / where(is_diagonal, 1, expand_dims(values, -2) - expand_dims(values, -1)))


def _lower_half(x: Value) -> Value:
    return where(_eye(x.shape[-1], x), x / 2, np.tril(x))


def _onto_lower(gradient: Value) -> Value:
    """From the gradient of a Hermitian matrix, that of the triangle which it is read from."""
    return _lower_half(gradient + _adjoint(gradient))


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


class EighResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


class SVDResult(NamedTuple):
    U: Value
    S: Value
    Vh: Value


def _system(op: str, a: Any, b: Any) -> tuple[Value, Value]:
    matrix, targets = as_numeric(op, "a", a), as_numeric(op, "b", b)
    dtype = common_dtype(*(Spec((), float_result(x.dtype)) for x in (matrix, targets)))
    return cast(matrix, dtype), cast(targets, dtype)


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Value:
    matrices, targets = _system("solve", a, b)
    if targets.ndim != 1:
        return Solve()(matrices, targets)
    x = Solve()(matrices, expand_dims(targets, 1))
    return reshape(x, x.shape[:-1])


@implements(np.linalg.inv)
def _inv(a: Value) -> Value:
    check_square("inv", Spec(a.shape, a.dtype))
    return Solve()(cast(a, dtype := float_result(a.dtype)), cast(_eye(a.shape[-1], a), dtype))


@implements(np.linalg.cholesky)
def _cholesky(a: Value, /, *, upper: bool = False) -> Value:
    return _adjoint(Cholesky()(_adjoint(a))) if arguments.flag("cholesky", "upper", upper) else Cholesky()(a)


@implements(np.linalg.slogdet)
def _slogdet(a: Value) -> SlogdetResult:
    return SlogdetResult(*LogDet()(a))


@implements(np.linalg.eigh)
def _eigh(a: Value, UPLO: str = "L") -> EighResult:
    return EighResult(*Eigh()(_as_lower("eigh", a, UPLO)))


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Value, UPLO: str = "L") -> Value:
    return Spectrum(is_hermitian=True)(_as_lower("eigvalsh", a, UPLO))


def _as_lower(op: str, a: Value, triangle: Any) -> Value:
    return _adjoint(a) if arguments.choice(op, "UPLO", triangle, ("L", "U", "l", "u")) in "Uu" else a


@implements(np.linalg.svd)
def _svd(a: Value, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not arguments.flag("svd", "compute_uv", compute_uv):
        return _svdvals(a)
    return SVDResult(*Svd(arguments.flag("svd", "full_matrices", full_matrices))(a))


@implements(np.linalg.svdvals)
def _svdvals(x: Value, /) -> Value:
    return Spectrum()(x)


@implements(np.linalg.pinv)
def _pinv(a: Value, rcond: float | None = None) -> Value:
    return Pinv(1e-15 if rcond is None else max(arguments.real("pinv", "rcond", rcond), 0))(a)


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Value, Value, Value, Value]:
    matrix, targets = _system("lstsq", a, b)
    if matrix.ndim != 2 or targets.ndim not in (1, 2) or differ(matrix.shape[0], targets.shape[0]):
        raise ValueError(f"lstsq: a has shape {matrix.shape} and b {targets.shape}, but must be (m, n) and (m[, k])")
    cutoff = None if rcond is None else arguments.real("lstsq", "rcond", rcond)
    if cutoff is not None and not 0 < cutoff < 1:
        cutoff = _EPSILON / 2  # As in LAPACK.
    # In double precision throughout, as in NumPy: a pseudo-inverse that is rounded first loses the residual.
    (m, n), dtype = matrix.shape, matrix.dtype
    matrix, targets = cast(matrix, widest(dtype)), cast(targets, widest(dtype))
    x, s = matmul(Pinv(cutoff)(matrix), targets), _svdvals(matrix)
    errors = reshape(targets - matmul(matrix, x), (m, *(targets.shape[1:] or (1,))))
    residuals = sum_(np.real(errors * np.conj(errors)), 0)
    share = _EPSILON * converted("lstsq", maximum(m, n), FLOAT64, matrix) if cutoff is None else cutoff
    kept = residuals[: residuals.shape[0] * minimum(maximum(m - n, 0), 1)]
    return (
        cast(x, dtype),
        cast(kept, part_dtype(dtype)),
        cast(sum_(s > share * s[:1]), INT32),
        cast(s, part_dtype(dtype)),
    )
