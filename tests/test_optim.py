"""Optimisers against values worked by hand, and against PyTorch where it is installed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stridewise import config, optim

# Ours, then PyTorch's name and the arguments that it needs besides.
PEERS = {
    "SGD": ("SGD", {}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "Adam": ("Adam", {}),
    "AdamW": ("AdamW", {}),
    "AMSGrad": ("Adam", {"amsgrad": True}),
    "AdaMax": ("Adamax", {}),
    "Nadam": ("NAdam", {}),
    "AdaGrad": ("Adagrad", {}),
    "AdaDelta": ("Adadelta", {}),
    "RMSProp": ("RMSprop", {}),
}
SETTINGS = [(name, options) for name in PEERS for options in ({}, {"lr": 0.1, "weight_decay": 0.3, "maximize": True})]
SETTINGS += [
    ("SGD", {"momentum": 0.8, "dampening": 0.3}),
    ("Adam", {"betas": (0.5, 0.7), "eps": 0.1, "amsgrad": True}),
    ("Adam", {"weight_decay": 2, "decoupled_weight_decay": True}),
    ("Nadam", {"momentum_decay": 0.5, "weight_decay": 2, "decoupled_weight_decay": True}),
    ("AdaMax", {"betas": (0.5, 0.7), "eps": 0.1}),
    ("AdaGrad", {"lr_decay": 0.1, "initial_accumulator_value": 2}),
    ("AdaDelta", {"rho": 0.5, "eps": 0.1}),
    ("RMSProp", {"momentum": 0.5, "centered": True, "alpha": 0.8}),
    ("Adam", {"clip_norm": 0.5, "weight_decay": 0.1}),
    ("SGD", {"clip_value": 0.5}),
]


@pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)
def test_steps_agree_with_pytorch(name, options):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    params = {"w": rng.standard_normal((3, 2)), "late": rng.standard_normal(())}
    tensors = {key: torch.tensor(value, requires_grad=True) for key, value in params.items()}
    shared = {key: value for key, value in options.items() if not key.startswith("clip")}
    ours, peer = getattr(optim, name)(**options), getattr(torch.optim, PEERS[name][0])
    theirs = peer(tensors.values(), **PEERS[name][1], **shared)
    for step in range(12):
        gradients = {
            "w": rng.standard_normal((3, 2)) / (1 + step),
            "late": rng.standard_normal(()) if step > 3 else None,
        }
        params = ours.step(params, gradients)
        for key, gradient in gradients.items():
            tensors[key].grad = None if gradient is None else torch.tensor(gradient)
        if "clip_norm" in options:
            torch.nn.utils.clip_grad_norm_(tensors.values(), options["clip_norm"])
        if "clip_value" in options:
            torch.nn.utils.clip_grad_value_(tensors.values(), options["clip_value"])
        theirs.step()
    for key, tensor in tensors.items():
        # PyTorch keeps Nadam's momentum product in float32.
        assert_allclose(params[key], tensor.detach().numpy(), rtol=1e-6 if name == "Nadam" else 1e-11)


@pytest.mark.parametrize(("name", "options"), [*SETTINGS, ("Adam", {"l1": 0.1, "l2": 0.2})], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_large_parameters_step_as_small_ones_do(name, options, dtype, tolerance):
    rng, copies = np.random.default_rng(0), 10000
    options = {key: value for key, value in options.items() if key != "clip_norm"}  # It depends on the size.
    optimizers = [getattr(optim, name)(**options) for _ in range(2)]
    small = rng.standard_normal(7).astype(dtype)
    large = np.tile(small, copies)
    for gradient in rng.standard_normal((4, 7)).astype(dtype):
        small, large = optimizers[0].step(small, gradient), optimizers[1].step(large, np.tile(gradient, copies))
    assert large.dtype == dtype
    assert_allclose(large, np.tile(small, copies), rtol=tolerance, atol=tolerance)


def test_a_subclass_gets_real_arrays_at_any_size():
    class Median(optim.SGD):
        def rule(self, gradient, slots, step, lr):
            return super().rule(gradient - np.median(gradient), slots, step, lr)

    gradient = np.arange(100001.0)
    assert_array_equal(Median(1).step(np.zeros_like(gradient), gradient), 50000 - gradient)


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [
        (optim.SGD(0.5), 1 + 2),
        (optim.SGD(0.5, 0.5), 1 + 2.5),
        (optim.Nesterov(0.5, 0.5), 1.5 + 3.25),
        (optim.Adam(1, (0.5, 0.5), 0), 1 + (10 / 3) / 12**0.5),
        (optim.AdaMax(1, (0.5, 0.5), 0), 1 + (10 / 3) / 4),
        (optim.AdaGrad(1, eps=0), 1 + 4 / 20**0.5),
        (optim.RMSProp(1, 0.5, 0), 2 / 2**0.5 + 4 / 3),
        (optim.AdaDelta(1, 0.5, 2), 2**0.5 + 4 * (3 / 11) ** 0.5),
        (optim.SGD(0.5, l1=1), 1.5 + 2.5),
        (optim.SGD(0.5, l2=0.2), 2 + 2.8),
        (optim.SGD(0.5, weight_decay=0.2, decoupled_weight_decay=True), 2 + 2.8),
        (optim.SGD(0.5, clip_value=3), 1 + 1.5),
        (optim.SGD(0.5, maximize=True), -3),
        (optim.SGD(optim.exponential_decay(1, 0.25)), 2 + 1),
    ],
)
def test_two_steps_from_ten_with_gradients_two_and_four(optimizer, change):
    assert_allclose(optimizer.step(optimizer.step(10.0, 2.0), 4.0), 10 - change)


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("dtype", ["float16", ">f4"])
def test_a_step_keeps_nesting_and_type_and_holds_on_to_no_argument(name, dtype):
    def descend(reuse):
        optimizer, params, buffer = getattr(optim, name)(0.1), [{"w": np.ones(2, dtype)}], np.empty(2, np.float32)
        for size in (1e-4, 3.0, -2.0):
            gradient = buffer if reuse else buffer.copy()
            gradient[:] = size
            before = params[0]["w"].copy()
            given, params = params, optimizer.step(params, [{"w": gradient}])
            assert_array_equal(given[0]["w"], before)
        return params[0]["w"]

    assert descend(False).dtype == np.dtype(dtype).newbyteorder("=") and np.isfinite(descend(False)).all()
    assert_array_equal(descend(True), descend(False))


def test_clipping_survives_a_gradient_whose_square_overflows():
    stepped = optim.SGD(1, clip_norm=5).step([np.float32(0)] * 2, [np.float32(3e30), np.float32(4e30)])
    assert_allclose(stepped, [-3, -4], rtol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.step_decay(8, 2, 0.5), [8, 8, 4, 4, 2]),
        (optim.polynomial_decay(9, 2, final=1, power=2), [9, 3, 1, 1]),
        (optim.cosine_decay(4, 3), [4, 3, 1, 0, 0]),
        (optim.warmup(optim.exponential_decay(6, 0.5), 3), [2, 4, 6, 6, 3]),
        (optim.warmup(2, 0), [2, 2]),
    ],
)
def test_schedules(schedule, rates):
    assert_allclose([schedule(step) for step in range(len(rates))], rates, atol=1e-12)


def test_errors_leave_the_state_alone():
    adam = optim.Adam()
    adam.step({"w": np.ones(2)}, {"w": np.ones(2)})
    state = adam.state
    for params, gradients, error, message in [
        ({"w": np.ones(2)}, {"v": np.ones(2)}, ValueError, r"keys \['w'\]"),
        ({"w": np.ones(2)}, {"w": np.ones(1)}, ValueError, r"params\['w'\] has shape \(2,\).*\(1,\)"),
        ({"w": np.ones(3)}, {"w": np.ones(3)}, ValueError, "new optimiser"),
        ({"w": np.arange(2)}, {"w": np.ones(2)}, TypeError, "only floats"),
    ]:
        with pytest.raises(error, match=message):
            adam.step(params, gradients)
    assert adam.state is state


@pytest.mark.parametrize("options", [{"lr": -1}, {"lr": np.nan}, {"betas": (0.9, 1)}, {"clip_norm": -1}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        optim.Adam(**options)


def test_a_large_parameter_follows_hyperparameters_that_are_assigned_between_steps():
    gradient, results = np.linspace(-1, 1, 1 << 16), []
    for optimize in (True, False):
        optimizer, param = optim.AdamW(0.1), np.ones(1 << 16)
        with config(optimize=optimize):
            for name, value in [("lr", 0.2), ("eps", 0.5), ("betas", [0.5, 0.6]), ("weight_decay", 0), ("l1", 0.3)]:
                param = optimizer.step(param, gradient * param)
                setattr(optimizer, name, value)
            results.append(optimizer.step(param, gradient))
    np.testing.assert_allclose(*results, rtol=1e-12, atol=1e-14)
