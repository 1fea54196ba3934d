"""What results mean, rule by rule. The rules that hold for every op alike are in test_ops.py."""

import array

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.core.window import Window
from stridewise.ops.window.max_indices import PaddedIndices
from stridewise.ops.window.max_pool import MaxPool
from stridewise.testing import check_gradients, validate

import reference
from harness import assert_close


def signal(*values, dtype=np.float64):
    return np.array([[values]], dtype)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


class OnlyDLPack:
    def __init__(self, source):
        self._source = source

    def __dlpack__(self, **options):
        return self._source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._source.__dlpack_device__()


class TestInputs:
    @pytest.mark.parametrize("convert", [np.ndarray.tolist, OnlyDLPack, memoryview, lambda x: x.view(np.recarray)])
    def test_anything_that_gives_an_array(self, convert):
        x, w = normal(1, 2, 7, dtype=np.float64), normal(3, 2, 2, dtype=np.float64)
        y = sw.conv(convert(x), convert(w), array.array("d", [1, 2, 3]))
        assert type(y) is np.ndarray
        assert_close(y, reference.conv(x, w, np.array([1, 2, 3])))

    def test_a_torch_tensor(self):
        torch = pytest.importorskip("torch")
        x = normal(1, 2, 6, 6)
        assert_close(sw.avg_pool(torch.from_numpy(x).mT, 2), reference.avg_pool(x.mT, 2))

    def test_a_memory_mapped_big_endian_mri_volume(self, tmp_path):
        voxels = np.random.default_rng(0).integers(-3000, 3000, (9, 10, 11))
        header = bytes(349)
        (tmp_path / "scan.img").write_bytes(header + voxels.astype(">i2").tobytes("F"))
        scan = np.memmap(tmp_path / "scan.img", ">i2", "r", len(header), voxels.shape, "F")[None, None]
        x, w = voxels[None, None], normal(2, 1, 3, 3, 3)
        assert_array_equal(sw.max_pool(scan, 2), reference.max_pool(x, 2).astype(np.int16), strict=True)
        assert_allclose(sw.avg_pool(scan, 2), reference.avg_pool(x, 2), strict=True)
        assert_array_equal(sw.upsample(scan, 2), reference.upsample(x, 2), strict=True)
        y = sw.conv(scan, w, padding="same")
        assert (type(y), y.dtype) == (np.ndarray, np.float32)
        assert_close(y, reference.conv(x, w, padding="same"))

    def test_a_ragged_list_is_refused(self):
        with pytest.raises(ValueError, match="max_pool: x is not an array"):
            sw.max_pool([[[1, 2], [3]]], 1)

    def test_arguments_may_be_lists_arrays_and_numpy_integers(self):
        x = normal(1, 2, 8, 9)
        y = sw.max_pool(x, np.array([2, 3]), stride=[np.int32(2), 1], padding=np.array([[0, 1], [1, 0]]))
        assert_array_equal(y, reference.max_pool(x, (2, 3), stride=(2, 1), padding=((0, 1), (1, 0))))

    @pytest.mark.parametrize(
        ("good", "bad"), [((2, 2), (2.0, 2.0)), ((1, 1), (True, True)), ([2, 2], [2.0, 2]), (2, 2.0)]
    )
    def test_an_earlier_call_does_not_excuse_an_equal_argument_of_the_wrong_kind(self, good, bad):
        x = normal(1, 1, 4, 4)
        sw.max_pool(x, good)
        with pytest.raises(TypeError, match="kernel takes whole numbers"):
            sw.max_pool(x, bad)


class TestOwnership:
    @pytest.mark.parametrize(
        "identity",
        [
            lambda x: sw.max_pool(x, 1),
            lambda x: sw.avg_pool(x, 1),
            lambda x: sw.adaptive_avg_pool(x, 5),
            lambda x: sw.upsample(x, 1),
            lambda x: sw.upsample(x, 1, mode="linear"),
            lambda x: sw.im2col(x, 1)[:, :, 0],
        ],
    )
    def test_an_op_that_changes_nothing_still_copies(self, identity):
        x = normal(2, 3, 5)
        first, second = identity(x), identity(x)
        assert_array_equal(first, x)
        assert not np.shares_memory(first, x) and not np.shares_memory(first, second)

    def test_a_pullback_may_be_called_again(self):
        x, w = normal(2, 3, 8, 8), normal(4, 3, 3, 3)
        y, pullback = sw.vjp(lambda x, w: sw.max_pool(sw.conv(x, w), 2), x, w)
        dy = normal(*y.shape)
        first = pullback(dy)
        for once, doubled in zip(first, pullback(2 * dy), strict=True):
            assert_array_equal(2 * once, doubled)

    @pytest.mark.parametrize(("op", "slow"), [(sw.conv, reference.conv), (sw.conv_transpose, reference.conv_transpose)])
    @pytest.mark.parametrize(("channels", "groups", "kernel"), [(3, 1, 2), (32, 1, 3), (32, 1, 1), (16, 16, 3)])
    def test_weights_changed_in_place_are_seen(self, op, slow, channels, groups, kernel):
        x, w, b = normal(2, channels, 16, 16), normal(channels, channels // groups, kernel, kernel), normal(channels)
        for _ in range(3):
            assert_close(op(x, w, b, groups=groups), slow(x, w, b, groups=groups))
            w.flat[w.size // 2] += 10
            b += 1

    def test_out_may_be_the_input_itself(self):
        x, w = normal(2, 16, 40, 40), normal(16, 16, 3, 3)
        expected = reference.conv(x, w, padding=1)
        assert sw.conv(x, w, padding=1, out=x) is x
        assert_close(x, expected)

    def test_out_whose_elements_share_memory_is_refused(self):
        out = np.lib.stride_tricks.as_strided(np.zeros(1), (1, 1, 2), (0, 0, 0))
        with pytest.raises(ValueError, match="share memory"):
            sw.max_pool(signal(1, 2, 3, 4), 2, out=out)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
class TestHalfTypesAccumulateInFloat32:
    """Adding ones in the type itself would stop at 2048, or for bfloat16 at 256."""

    def test_sums(self, dtype):
        ones = np.ones((1, 1, 4096), dtype)
        sums = [
            sw.conv(ones, ones),
            sw.conv_weight_grad(ones, ones, 1),
            sw.lp_pool(ones, 4096, p=1),
            sw.col2im(np.ones((1, 1, 4096, 4096), dtype), 1, padding=4095),
            sw.max_unpool(ones, np.zeros(ones.shape, int), 1, accumulate=True),
        ]
        assert [(total.dtype, total.item()) for total in sums] == [(dtype, 4096)] * len(sums)

    @pytest.mark.parametrize("channels_last", [False, True])
    @pytest.mark.parametrize("op", [sw.conv, sw.conv_transpose])
    def test_bias_gradient(self, dtype, op, channels_last):
        x, w = np.ones((2048, 2, 2), dtype), np.ones((2, 2, 1), dtype)
        y, pullback = sw.vjp(lambda b: op(x, w, b, channels_last=channels_last), np.zeros(2, dtype))
        assert pullback(np.ones_like(y))[0].tolist() == [4096, 4096]

    def test_structure_gradient(self, dtype):
        y, pullback = sw.vjp(lambda s: sw.grey_erosion(np.ones((4096, 2, 1), dtype), s), np.zeros((2, 1), dtype))
        assert pullback(np.ones_like(y))[0].tolist() == [[-4096], [-4096]]

    def test_squares_do_not_overflow(self, dtype):
        x = signal(384, 512, dtype=dtype)
        assert sw.lp_pool(x, 2).item() == 640
        assert sw.local_response_norm(x, 1, alpha=1, beta=0.5, bias=0).tolist() == [[[1, 1]]]


class TestTypes:
    def test_python_scalars_do_not_promote(self):
        x = normal(1, 2, 6)
        y, pullback = sw.vjp(lambda x: 2.5 * sw.lp_pool(x, 2, p=3.0) + 1, x)
        assert y.dtype == pullback(y)[0].dtype == np.float32

    def test_each_gradient_has_its_arguments_type(self):
        arrays = normal(1, 2, 6, dtype=np.float16), normal(3, 2, 2, dtype=">f4"), normal(3, dtype=np.float64)
        y, pullback = sw.vjp(sw.conv, *arrays)
        assert [gradient.dtype for gradient in pullback(y)] == [np.float16, np.float32, np.float64]

    def test_an_integer_argument_has_no_gradient(self):
        with pytest.raises(TypeError, match="argument 0 has dtype int64"):
            sw.vjp(lambda x: sw.avg_pool(x, 2), signal(1, 2, dtype=np.int64))

    @pytest.mark.parametrize(
        "dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
    )
    def test_max_pooling_is_exact_at_an_integer_types_limits(self, dtype):
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        y, indices = sw.max_pool(signal(most - 1, most, least, least, dtype=dtype), 2, padding=2, return_indices=True)
        assert_array_equal(y, signal(least, most, least, least, dtype=dtype), strict=True)
        assert_array_equal(indices, signal(-1, 1, 2, -1, dtype=np.int64), strict=True)


class TestMaximum:
    def test_the_first_in_row_major_order_takes_the_gradient_and_overlaps_add(self):
        x = np.array([[[[0.0, 5, 5], [5, 5, 0]]]])
        _, pullback = sw.vjp(lambda x: sw.max_pool(x, 2, stride=1), x)
        assert pullback(np.array([[[[1.0, 10]]]]))[0].tolist() == [[[[0, 11, 0], [0, 0, 0]]]]

    def test_indices_count_within_one_unpadded_channel(self):
        x = -np.arange(1.0, 17).reshape(2, 2, 2, 2)
        y, indices = sw.max_pool(x, 2, padding=1, return_indices=True)
        assert_array_equal(y, x)
        assert_array_equal(indices, np.broadcast_to([[0, 1], [2, 3]], x.shape), strict=True)

    def test_accumulating_unpool_is_the_gradient(self):
        x, dy = normal(2, 3, 7, 7), normal(2, 3, 5, 5)
        (_, indices), pullback = sw.vjp(lambda x: sw.max_pool(x, 3, stride=1, return_indices=True), x)
        assert_close(sw.max_unpool(dy, indices, 7, accumulate=True), pullback((dy, None))[0])

    @pytest.mark.parametrize(("op", "sign"), [(sw.grey_dilation, 1), (sw.grey_erosion, -1)])
    def test_the_first_extreme_takes_both_of_morphologys_gradients(self, op, sign):
        y, pullback = sw.vjp(op, sign * signal(1, 1, nan, 0), np.zeros((1, 2)))
        dx, ds = pullback(signal(1, 10, 100))
        assert_array_equal(y, sign * signal(1, nan, nan))
        assert dx.tolist() == [[[1, 0, 110, 0]]]
        assert ds.tolist() == ([[10, 101]] if sign == 1 else [[-101, -10]])

    @pytest.mark.parametrize(("op", "sign"), [(sw.grey_dilation, 1), (sw.grey_erosion, -1)])
    @pytest.mark.parametrize("channels_last", [False, True])
    @pytest.mark.parametrize("footprints", [[[0, 1, 1]], [[1, 0, 1], [0, 0, 1], [0, 0, 0], [1, 1, 1]]])
    def test_minus_infinity_is_outside_a_structures_footprint(self, op, sign, channels_last, footprints):
        rng, inside = np.random.default_rng(0), np.array(footprints, bool)
        x = rng.choice([inf, -inf, -inf, nan, 1, 2], (2, len(inside), 40))
        heights, dy = np.where(inside, rng.integers(3, size=inside.shape), -inf), normal(2, len(inside), 38)
        y, dx, ds = np.full(dy.shape, -inf), np.zeros(x.shape), np.zeros(inside.shape)
        for n, c, o in np.ndindex(y.shape):
            if len(taps := np.flatnonzero(inside[c])):
                tap = taps[np.argmax(x[n, c, o + taps] + heights[c, taps])]
                y[n, c, o] = x[n, c, o + tap] + heights[c, tap]
                dx[n, c, o + tap] += dy[n, c, o]
                ds[c, tap] += sign * dy[n, c, o]

        def filtered(x, heights):
            y = op(x.mT if channels_last else x, heights[:, ::-sign], channels_last=channels_last)
            return y.mT if channels_last else y

        result, pullback = sw.vjp(filtered, sign * x, heights)
        assert_array_equal([result, filtered(sign * x, heights)], [sign * y] * 2)
        for got, expected in zip(pullback(dy.astype(float)), (dx, ds), strict=True):
            assert_allclose(got, expected, atol=1e-12)


class TestOutputPadding:
    def test_it_may_reach_the_dilation(self):
        y = sw.conv_transpose(signal(2, 3), signal(1, 10), dilation=2, output_padding=1)
        assert y.tolist() == [[[2, 3, 20, 30, 0]]]
        with pytest.raises(ValueError, match=r"below the stride \(1,\) or the dilation \(2,\)"):
            sw.conv_transpose(signal(2, 3), signal(1, 10), dilation=2, output_padding=2)

    @pytest.mark.parametrize("padding", [0, 1, 3])
    @pytest.mark.parametrize(("stride", "dilation", "extra"), [(1, 2, 1), (1, 4, 3), (2, 3, 2), (2, 5, 3), (3, 2, 2)])
    def test_it_cuts_less_from_the_end(self, stride, dilation, extra, padding):
        x, w = normal(2, 4, 5, 3, dtype=float), normal(4, 3, 3, 2, dtype=float)
        window = {"stride": (stride, 2), "dilation": (dilation, 1), "groups": 2}
        whole = np.pad(reference.conv_transpose(x, w, **window), ((0, 0), (0, 0), (0, extra), (0, 1)))
        expected = whole[:, :, padding : whole.shape[2] - padding]

        def transposed(x, w):
            return sw.conv_transpose(x, w, padding=(padding, 0), output_padding=(extra, 1), **window)

        assert_close(transposed(x, w), expected)
        assert_close(transposed(sw.Graph().placeholder("x", (None, 4, None, None), float), w).eval({"x": x}), expected)
        check_gradients(transposed, x, w, order=2)


class TestLongSums:
    @pytest.mark.parametrize("channels_last", [False, True])
    @pytest.mark.parametrize("size", [(4096, 4096), (2**24,), (2**24, 1)])
    def test_an_average_does_not_drift(self, size, channels_last):
        x = np.full((1, *size, 1) if channels_last else (1, 1, *size), 0.1, np.float32)
        assert_allclose(sw.avg_pool(x, size, channels_last=channels_last), 0.1, rtol=2e-7)
        assert_allclose(sw.adaptive_avg_pool(x, 1, channels_last=channels_last), 0.1, rtol=2e-7)

    def test_nor_across_channels(self):
        x = np.full((1, 1024, 1024, 9), 0.1, np.float32)
        assert_allclose(sw.adaptive_avg_pool(x, 1, channels_last=True), 0.1, rtol=1e-6)
        assert_allclose(sw.lp_pool(x, 1024, channels_last=True), 102.4, rtol=1e-6)

    def test_nor_a_bias_gradient(self):
        x, w = np.zeros((1, 1024, 1024, 2), np.float32), np.ones((2, 2, 1, 1), np.float32)
        y, pullback = sw.vjp(lambda b: sw.conv(x, w, b, channels_last=True), np.zeros(2, np.float32))
        assert_allclose(pullback(np.full_like(y, 0.1))[0], 0.1 * 2**20, rtol=1e-5)


class TestNorm:
    @pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e25), ("f4", 1e-25), ("f8", 1e200), ("f8", 1e-200)])
    @pytest.mark.parametrize("p", [2, 3])
    def test_powers_neither_overflow_nor_vanish(self, dtype, scale, p):
        y, pullback = sw.vjp(lambda x: sw.lp_pool(x, 2, p=p), signal(-3 * scale, 4 * scale, dtype=dtype))
        norm = (3**p + 4**p) ** (1 / p)
        assert_allclose(y, norm * scale, rtol=1e-5)
        assert_allclose(pullback(np.ones_like(y))[0], signal(-((3 / norm) ** (p - 1)), (4 / norm) ** (p - 1)), 1e-5)

    def test_the_second_derivative_is_finite_on_zeros(self):
        first = sw.grad(lambda x: sw.lp_pool(x, 2).sum())
        assert_allclose(sw.grad(lambda x: first(x).sum())(signal(0, 0, 3, 4)), signal(0, 0, 4 / 125, -3 / 125))


class TestAllPadding:
    @pytest.mark.parametrize(
        ("op", "empty"),
        [
            (lambda x: sw.max_pool(x, 1, padding=1), -inf),
            (lambda x: sw.avg_pool(x, 1, padding=1), 0),
            (lambda x: sw.avg_pool(x, 1, padding=1, count_include_pad=True), 0),
            (lambda x: sw.lp_pool(x, 1, padding=1), 0),
            (lambda x: sw.lp_pool(x, 1, padding=1, p=inf), 0),
            (lambda x: sw.grey_dilation(x, [[0.0]], padding=1), -inf),
            (lambda x: sw.grey_erosion(x, [[0.0]], padding=1), inf),
        ],
    )
    def test_such_a_window_passes_no_gradient(self, op, empty):
        y, pullback = sw.vjp(op, signal(2, 3))
        assert_array_equal(y, signal(empty, 2, 3, empty))
        assert_array_equal(pullback(signal(nan, 5, 7, inf))[0], signal(5, 7))

    def test_dilation_can_step_over_the_whole_input(self):
        y, indices = sw.max_pool(signal(5), 2, stride=1, dilation=2, padding=1, return_indices=True)
        assert (y.item(), indices.item()) == (-inf, -1)
        assert sw.max_unpool(y, indices, 1).item() == 0


class TestSizes:
    def test_in_ceil_mode_a_window_may_be_longer_than_the_padded_input(self):
        assert sw.max_pool(signal(1, 5), 3, stride=2, ceil_mode=True).tolist() == [[[5]]]
        assert sw.avg_pool(signal(1, 5), 3, stride=2, ceil_mode=True, count_include_pad=True).tolist() == [[[3]]]

    @pytest.mark.parametrize("padding", [0, "same"])
    def test_an_output_size_below_one_is_an_error_even_with_an_empty_batch(self, padding):
        with pytest.raises(ValueError, match="no window fits"):
            sw.conv(np.ones((0, 1, 0)), np.ones((1, 1, 3)), padding=padding)

    def test_no_channels(self):
        assert sw.max_pool(np.ones((2, 0, 4)), 2).shape == (2, 0, 2)
        assert sw.conv(np.ones((2, 3, 4)), np.ones((0, 3, 2))).shape == (2, 0, 3)
        assert sw.conv(np.ones((1, 0, 4)), np.ones((1, 0, 2)), [7.0]).tolist() == [[[7, 7, 7]]]

    @pytest.mark.parametrize("rank", [5, 7])
    def test_more_spatial_axes_than_the_property_tests_draw(self, rank):
        x, w = normal(1, 2, *[3] * rank), normal(2, 2, *[2] * rank)
        assert_close(sw.conv(x, w), reference.conv(x, w))
        assert_close(sw.max_pool(x, 2, ceil_mode=True), reference.max_pool(x, 2, ceil_mode=True))


@pytest.mark.parametrize("channels_last", [False, True])
class TestFastAlgorithms:
    """At sizes where the default choice may be Winograd."""

    def arrays(self, channels_last, dtype=np.float32):
        return normal(*(2, 24, 24, 64) if channels_last else (2, 64, 24, 24), dtype=dtype), normal(48, 64, 3, 3)

    @pytest.mark.parametrize(("dtype", "of_bound", "of_output"), [(np.float32, 2e-5, 5e-5), (np.float64, 1e-12, 1e-12)])
    def test_error_budget(self, channels_last, dtype, of_bound, of_output):
        x, w = self.arrays(channels_last, dtype)
        options = {"padding": 1, "channels_last": channels_last}
        expected = reference.conv(x, w, **options)
        assert np.abs(sw.conv(x, w, **options) - expected).max() <= of_output * np.abs(expected).max()
        x, w = np.abs(x) + 100, np.abs(w)
        expected = reference.conv(x, w, **options)
        assert np.abs(sw.conv(x, w, **options) - expected).max() <= of_bound * expected.max()

    @pytest.mark.parametrize("value", [nan, inf])
    def test_a_value_that_is_not_finite_stays_in_its_windows(self, channels_last, value):
        x, w = self.arrays(channels_last)
        x[1, 10, 10, 10] = value
        assert_close(sw.conv(x, w, channels_last=channels_last), reference.conv(x, w, channels_last=channels_last))

    def test_exact_sums_directly(self, channels_last):
        x, w = (np.round(4 * array) for array in self.arrays(channels_last))
        with sw.config(exact=True):
            y = sw.conv(x, w, channels_last=channels_last)
        assert_array_equal(y, reference.conv(x, w, channels_last=channels_last))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("pool", [sw.max_pool, sw.avg_pool, sw.lp_pool])
def test_a_single_cell_with_many_channels_pools_into_several(pool, dtype):
    # Such an input is channels-last in memory too, but its result is not.
    x = np.arange(1, 81, dtype=dtype).reshape(2, 40, 1, 1)
    y, pullback = sw.vjp(lambda x: pool(x, 2, stride=1, padding=1), x)
    np.testing.assert_allclose(y, np.broadcast_to(x, (2, 40, 2, 2)), rtol=1e-6)
    np.testing.assert_allclose(pullback(y)[0], 4 * x, rtol=1e-6)


def test_padded_indices_drop_only_a_tie_with_padding_that_comes_first():
    graph = sw.Graph()
    x = graph.constant("x", signal(-inf, -inf, 1, -inf, -inf))
    window = Window.parse("max_pool", 1, 2, 1, 1)
    y, indices = MaxPool(window, indices="int64")(x)
    dropped = PaddedIndices(window, (5,))(indices, y)
    validate(graph, expected={indices: [[[0, 0, 2, 2, 3, 4]]], dropped: [[[-1, 0, 2, 2, 3, 4]]]})


@pytest.mark.parametrize("value", [None, {"w": 1}, "w.npy"])
def test_what_is_no_array_is_named_in_the_error(value):
    with pytest.raises(TypeError) as refusal:
        sw.conv(np.ones((1, 1, 3)), value)
    assert str(refusal.value) == f"conv: w must be an array, but is {value!r}"


def test_hard_swish_has_the_mean_of_both_slopes_at_its_corners():
    x = np.array([-np.inf, -4, -3, 0, 1.5, 3, 4, np.inf])
    with np.errstate(invalid="ignore"):
        assert sw.grad(lambda x: sw.hard_swish(x).sum())(x).tolist() == [0, 0, -0.25, 0.5, 1, 1.25, 1, 1]
