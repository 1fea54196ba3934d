import re

import numpy as np
import pytest

import stridewise as sw
from stridewise.testing import check_gradients

X = np.random.default_rng(0).standard_normal((4, 5))


def with_slope(value, x, slope):
    """`value`, but with the gradient `slope` for x."""
    return sw.stop_gradient(value) + (x - sw.stop_gradient(x)) * slope


def wrong_at(index, shape=X.shape, by=1.001):
    slope = np.ones(shape)
    slope[index] = by
    return lambda x: with_slope(x, x, slope)


def test_a_right_gradient_costs_one_projection():
    calls = []
    report = check_gradients(lambda x: calls.append(x) or np.tanh(x), np.linspace(-2, 2, 10_000))
    assert report == (10_000, 0)
    assert len(calls) < 10


def test_a_failure_names_the_argument_the_element_and_both_values():
    with pytest.raises(AssertionError, match=r"argument 1\['w'\] at element \(2, 3\)") as failure:
        check_gradients(lambda a, b: a + wrong_at((2, 3), by=2)(b["w"]), X, {"w": X})
    analytic, numeric = map(float, re.findall(r"gives? ([-\d.]+)", str(failure.value)))
    assert analytic == pytest.approx(2 * numeric)


def test_one_slightly_wrong_element_among_many_is_found():
    with pytest.raises(AssertionError, match=r"\(77, 123\)"):
        check_gradients(wrong_at((77, 123), (300, 300)), np.ones((300, 300)))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: with_slope(x[::-1], x, 1.0),  # A cotangent of ones would pass this.
        lambda x: x * sw.stop_gradient(x),
        lambda x: np.where(x > 0, np.sqrt(x), 0),  # NaN leaks from the side not taken.
        lambda x: with_slope(np.exp(30 * x), x, 29 * sw.stop_gradient(np.exp(30 * x))),
        lambda x: 1e-4 * x * sw.stop_gradient(x),
        lambda x: (x, sw.stop_gradient(x)),
    ],
)
def test_wrong_gradients_fail(f):
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_gradients(f, X)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (sw.relu, np.zeros(500)),
        (np.abs, np.array([0.0, 1.0])),
        (np.floor, np.arange(3.0)),
        (np.sqrt, np.array([0.0, 4.0])),
        (lambda x: np.sum(sw.max_pool(x, 2, stride=1) * np.array([1, -3, 2])), np.ones((1, 1, 4))),
        (lambda x: sw.lp_pool(x, 2), np.zeros((1, 1, 4))),
    ],
)
def test_a_kink_is_no_failure(f, x):
    report = check_gradients(f, x)
    assert report.kinks > 0 and report.checked == x.size


def test_kinks_are_counted_at_both_orders():
    assert check_gradients(sw.relu, np.array([-1.0, 0, 1])).kinks == 1
    assert check_gradients(sw.relu, np.array([-1.0, 0, 1]), order=2).kinks == 2


@pytest.mark.parametrize("distance", [1e-13, 1e-9, 1e-7, 1e-6, 5e-6])
def test_nor_is_a_kink_within_one_step(distance):
    check_gradients(sw.relu, np.array([distance, -distance]))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: with_slope(sw.relu(x), x, 1.0),
        lambda x: with_slope(sw.relu(x), x, 0.5),  # At zero, a central difference gives just that.
        lambda x: np.sqrt(x * x),
    ],
)
def test_a_kink_does_not_hide_a_wrong_rule(f):
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_gradients(f, np.zeros(100))


@pytest.mark.parametrize(
    ("f", "x"), [(np.log, [1e-7, 1.0]), (lambda x: 1 / x, [1e-4]), (np.square, [1e9, 1.0]), (np.sin, [1e5])]
)
def test_awkward_scales_raise_no_false_alarm(f, x):
    assert check_gradients(f, np.array(x)) == (len(x), 0)


def test_second_order_is_checked_on_request():
    def square(x):
        return with_slope(x * x, x, 2 * sw.stop_gradient(x))

    check_gradients(square, X)
    with pytest.raises(AssertionError, match="wrong gradient of order 2 for argument 0"):
        check_gradients(square, X, order=2)


def test_masks_choose_the_elements():
    f = wrong_at((2, 3))
    assert check_gradients(f, X, masks=[np.arange(5) != 3]).checked == 16
    assert check_gradients(lambda a, b: f(a) + b, X, X, masks=[False, None]).checked == 20
    with pytest.raises(AssertionError):
        check_gradients(f, X, masks=[np.arange(5) == 3])


def test_samples_limit_the_elements():
    assert check_gradients(np.exp, X, samples=7).checked == 7


def test_narrow_floats_are_widened_integers_are_fixed_and_nothing_is_changed():
    logits = X.astype(np.float16)
    logits.flags.writeable = False
    assert check_gradients(sw.softmax_cross_entropy, logits, np.array([0, 4, 2, 1])).checked == 20


def test_the_gradient_is_taken_in_the_layout_given():
    def right_only_if_contiguous(x):
        return with_slope(x, x, 1.0 if sw.stop_gradient(x).flags.c_contiguous else 2.0)

    check_gradients(right_only_if_contiguous, X)
    with pytest.raises(AssertionError):
        check_gradients(right_only_if_contiguous, X.T)


def test_a_function_that_is_nowhere_smooth_does_not_pass():
    rng = np.random.default_rng(0)
    with pytest.raises(AssertionError, match="cannot be judged"):
        check_gradients(lambda x: x + rng.random(x.shape), X)


@pytest.mark.parametrize(
    ("f", "x", "options", "message"),
    [
        (np.negative, np.arange(3), {}, "nothing to check"),
        (np.exp, X, {"masks": [False]}, "nothing to check"),
        (np.argmax, X, {}, "nothing to check"),
        (lambda x: x * np.nan, X, {}, "nothing to check"),
        (lambda x: x.astype(np.float32), X, {}, "returns float32"),
        (np.exp, X, {"masks": [None, None]}, "one per argument"),
        (np.exp, X, {"masks": [np.ones(3, bool)]}, "its mask"),
        (np.exp, X, {"eps": 0}, "eps must be above 0"),
        (np.exp, X, {"samples": 0}, "samples must be at least 1"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(f, x, options, message):
    with pytest.raises(ValueError, match=message):
        check_gradients(f, x, **options)
