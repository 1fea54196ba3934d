"""The torch dialect: answers worked out by hand, and seeded calls, valid or not, against PyTorch itself."""

import inspect
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects import torch as F

ROW = np.array([[[1.0, 2, 3, 4, 5]]])


def test_same_padding_puts_the_odd_cell_after():
    assert_array_equal(F.conv1d(ROW, np.array([[[1.0, 10]]]), padding="same"), [[[21, 32, 43, 54, 5]]])


def test_output_padding_may_reach_the_dilation():
    y = F.conv_transpose1d(ROW[..., :2], np.array([[[1.0, 10]]]), np.array([0.5]), output_padding=2, dilation=3)
    assert_array_equal(y, [[[1.5, 2.5, 0.5, 10.5, 20.5, 0.5, 0.5]]])


def test_ceil_mode_drops_a_window_that_starts_past_the_input():
    y, indices = F.max_pool1d(-ROW[0], 2, 2, 1, ceil_mode=True, return_indices=True)
    assert_array_equal(y, [[-1, -2, -4]])
    assert_array_equal(indices, np.array([[0, 1, 3]]), strict=True)


def test_averages_count_padding_but_not_the_overhang():
    assert_allclose(F.avg_pool1d(ROW[..., :4], 3, 2, 1, ceil_mode=True), [[[1, 3, 2]]])
    assert_allclose(F.avg_pool1d(ROW[..., :4], 3, 2, 1, True, count_include_pad=False), [[[1.5, 3, 4]]])
    assert_allclose(F.avg_pool2d(ROW, (1, 2), divisor_override=-2), [[[-1.5, -3.5]]])


def test_lp_pool_keeps_signs_and_scales_an_overhanging_window():
    assert_allclose(F.lp_pool1d(-ROW, 1, 2, ceil_mode=True), [[[-3, -7, -10]]])
    assert np.isnan(F.lp_pool1d(-ROW, 3, 2)).all()
    assert_array_equal(F.lp_pool1d(-ROW, np.inf, 2), [[[2, 4]]])
    assert_array_equal(F.lp_pool1d(-ROW, -np.inf, 2), [[[1, 3]]])


@pytest.mark.parametrize("power", [2, 3])
def test_lp_pool_passes_no_gradient_at_zero(power):
    gradient = sw.grad(lambda x: F.lp_pool1d(x, power, 2, ceil_mode=True).sum())(np.zeros((1, 3)))
    assert_array_equal(gradient, [[0, 0, 0]])


def test_unpooling_assigns_and_its_gradient_gathers():
    indices = np.array([[[1, 1]]])
    y, pullback = sw.vjp(lambda x: F.max_unpool2d(x, indices, (1, 2)), np.array([[[7.0, 7]]]))
    assert_array_equal(y, [[[0, 7, 0, 0]]])
    assert_array_equal(pullback(ROW[..., :4])[0], [[[2, 2]]])


def test_adaptive_sizes_of_none_and_zero():
    assert_allclose(F.adaptive_avg_pool2d(ROW, (None, 2)), [[[2, 4]]])
    assert [result.shape for result in F.adaptive_max_pool2d(ROW, (0, 2), True)] == [(1, 0, 2)] * 2


def test_an_even_response_window_has_its_extra_channel_before():
    assert_allclose(F.local_response_norm(np.array([[[1.0], [2]]]), 2, alpha=2, beta=1), [[[1 / 2], [2 / 6]]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.conv1d(ROW, ROW, stride=2, padding="same"), "needs a stride of 1"),
        (lambda: F.conv1d(ROW, ROW, padding="full"), "padding must be one of"),
        (lambda: F.conv2d(ROW[0], ROW[None]), "must have 4 axes, or 3 unbatched"),
        (lambda: F.conv_transpose1d(ROW, ROW, padding="same"), "in cells"),
        (lambda: F.conv_transpose1d(ROW, ROW, stride=2, output_padding=2), "output_padding"),
        (lambda: F.conv_transpose1d(ROW, ROW, padding=5), "less padding"),
        (lambda: F.max_pool1d(ROW, 3, padding=2, dilation=2), "at most half"),
        (lambda: F.avg_pool2d(ROW, 1, divisor_override=0), "must not be 0"),
        (lambda: F.lp_pool1d(ROW, 0, 2), "other than 0"),
        (lambda: F.lp_pool2d(ROW, 2, (1,)), "1 entries"),
        (lambda: F.adaptive_max_pool2d(ROW, None), "only its entries"),
        (lambda: F.adaptive_avg_pool2d(ROW, (2, -1)), "output_size"),
        (lambda: F.max_unpool2d(ROW, np.full(ROW.shape, -1), 1), "must not be negative"),
        (lambda: F.max_unpool2d(ROW, np.zeros(ROW.shape, int), 2, output_size=(2, 12)), "less than the stride"),
        (lambda: F.unfold(ROW, (1,)), "1 entries"),
        (lambda: F.fold(ROW, (1, 4), 1), "4 columns"),
        (lambda: F.local_response_norm(ROW[0], 1), "batch axis"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_functions_show_their_own_names_and_signatures():
    assert F.conv_transpose2d.__name__ == "conv_transpose2d"
    names = "input weight bias stride padding output_padding groups dilation"
    assert list(inspect.signature(F.conv_transpose2d).parameters) == names.split()


def rough_call(name, rank, rng):
    """Arguments that are often out of range, which the audit's valid calls never are."""

    def per_axis(*values):
        return rng.choice(values) if rng.random() < 0.4 else tuple(rng.choices(values, k=rng.choice([rank] * 9 + [4])))

    def array(*shape):
        return np.random.default_rng(rng.getrandbits(32)).standard_normal(shape)

    x = array(*rng.choice([(2,), (2,), ()]), 4, *rng.choices(range(3, 8), k=rank))
    window = {"stride": per_axis(1, 1, 2, 3), "padding": per_axis(0, 0, 1, 1, 2)}
    if name.startswith("conv"):
        groups = rng.choice([1, 1, 2, 3])
        w = array(4, rng.choice([4, 2]), *rng.choices(range(1, 5), k=rank))
        extra = {"output_padding": per_axis(0, 1, 2)} if "transpose" in name else {}
        return (x, w), window | extra | {"dilation": per_axis(1, 1, 2, 3), "groups": groups}
    return (x, per_axis(1, 2, 3)), window | {"ceil_mode": rng.random() < 0.5}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("family", ["conv", "conv_transpose", "max_pool", "avg_pool"])
def test_accepts_and_refuses_as_pytorch_does(family, rank):
    torch = pytest.importorskip("torch")
    name, rng, refused = f"{family}{rank}d", random.Random(0), 0
    for _ in range(120):
        args, kwargs = rough_call(name, rank, rng)
        tensors = [torch.from_numpy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        try:
            expected = getattr(torch.nn.functional, name)(*tensors, **kwargs).numpy()
        except RuntimeError:
            expected = np.empty(0)
        if expected.size:
            assert_allclose(getattr(F, name)(*args, **kwargs), expected, atol=1e-12, err_msg=str(kwargs))
        else:
            refused += 1
            with pytest.raises(ValueError, match=family):
                getattr(F, name)(*args, **kwargs)
    assert 0 < refused < 120


@pytest.mark.parametrize(("pool", "rank"), [(F.lp_pool2d, 2), (F.lp_pool3d, 3)])
def test_lp_pooling_repeats_one_stride_but_not_one_kernel_size(pool, rank):
    x = np.ones((1, 1, *[4] * rank))
    assert pool(x, 2, 2, (1,)).shape == (1, 1, *[3] * rank)
    with pytest.raises(ValueError, match="kernel_size has 1 entries"):
        pool(x, 2, (2,))
