"""Seeded random networks, made of all that the passes rewrite, with branches that meet again."""

import numpy as np

import stridewise as sw


class Network:
    """Grows a graph from an image whose sizes are unknown, or with `fixed`, known. `images` are channels first."""

    def __init__(self, seed, dtype="float64", fixed=False):
        self.rng, self.dtype, self.graph = np.random.default_rng(seed), dtype, sw.Graph()
        self.rank = self.pick([1, 2, 2, 2, 3])
        self.shape = (self.pick([1, 2]), self.pick([1, 3, 8]), *(self.pick([4, 5, 7]) for _ in range(self.rank)))
        declared = self.shape if fixed else (None, self.shape[1], *[None] * self.rank)
        self.images = [self.graph.placeholder("x", declared, dtype)]
        self.others = []
        for _ in range(self.rng.integers(6, 16)):
            x = self.images[-1] if self.rng.random() < 0.8 else self.pick(self.images)
            self.images.append(getattr(self, self.pick(LAYERS))(x))
        self.outputs = list(dict.fromkeys([self.images[-1], self.pick(self.images), *self.others]))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def feeds(self, growth=0):
        shape = (self.shape[0] + growth, self.shape[1], *(size + growth for size in self.shape[2:]))
        return {"x": self.rng.standard_normal(shape).astype(self.dtype)}

    def gradients(self):
        loss = sum((np.sin(y)).sum() for y in self.outputs)
        return [loss, *self.graph.gradients(loss, [self.images[0], *self.graph.variables.values()])]

    def stored(self, *shape, scale=1.0, offset=0.0):
        make = self.graph.variable if self.rng.random() < 0.7 else self.graph.constant
        return make(f"p{len(self.graph.nodes)}", offset + scale * self.rng.uniform(-1, 1, shape), self.dtype)

    def per_channel(self, x, **spread):
        shape = (x.shape[1], *[1] * self.rank)
        return self.stored(*self.pick([(), (1,), shape, (1, *shape)]), **spread)

    def conv(self, x, padding=None):
        channels, kernel = x.shape[1], self.pick([1, 2, 3])
        groups = self.pick([1, 1, channels, 2 - channels % 2])
        filters = groups * (self.pick([1, 2]) if groups > 2 else self.pick([2, 4, 8, 10]))
        w = self.stored(filters, channels // groups, *[kernel] * self.rank, scale=kernel**-self.rank)
        bias = self.pick([None, self.stored(filters)])
        padding = self.pick(["same", kernel // 2]) if padding is None else padding
        options = {"stride": self.pick([1, 1, 2]), "padding": padding, "groups": groups}
        if self.rng.random() < 0.2:
            return np.moveaxis(sw.conv(np.moveaxis(x, 1, -1), w, bias, channels_last=True, **options), -1, 1)
        return sw.conv(x, w, bias, **options)

    def conv_and_scales(self, x):
        y = self.pick([self.conv, self.conv_transpose])(x)
        for _ in range(self.pick([1, 2, 3])):
            y = self.pick([self.affine, self.affine, self.fixed_norm])(y)
        return y

    def conv_transpose(self, x):
        groups = self.pick([1, 2 - x.shape[1] % 2])
        w = self.stored(x.shape[1], self.pick([1, 4, 8]), *[2] * self.rank, scale=0.3)
        return sw.conv_transpose(x, w, self.pick([None, self.stored(w.shape[1] * groups)]), groups=groups)

    def padded(self, x):
        widths = [(0, 0), (0, int(self.rng.random() < 0.1)), *[(self.pick([1, 2]), 1)] * self.rank]
        options = self.pick([{}, {}, {}, {}, {"constant_values": 0.5}, {"mode": "edge"}])
        y = np.pad(x, widths, **options)
        return self.pick([lambda: self.conv(y, self.pick([0, 0, 1, 1, "same"]))] * 2 + [lambda: self.pool(y)])()

    def affine(self, x):
        a = self.per_channel(x, scale=0.5, offset=self.pick([-1, 1]))
        forms = [x * a, a * x, x / a, x + a, a + x, x - a, a - x, x / 6 * a, x * 0.5 * a, x * 1, x * 1.0 + 0]
        return self.pick(forms)

    def fixed_norm(self, x):
        vectors = [self.stored(x.shape[1]) for _ in range(3)]
        return sw.batch_norm(x, *vectors, self.stored(x.shape[1], scale=0.5, offset=1))

    def batch_norm(self, x):
        return sw.batch_norm(x, self.stored(x.shape[1]), self.stored(x.shape[1]), eps=0.1)

    def activation(self, x):
        forms = [sw.relu, sw.hard_swish, sw.gelu, sw.silu, np.tanh, np.cos, sw.stop_gradient]
        return self.pick([*forms, lambda x: np.where((x > 0.1) | (x < -1), x, 0.1 * x), lambda x: (x > 0.1) * x])(x)

    def dropout(self, x):
        return sw.dropout(x, 0.25, seed=7)

    def residual(self, x):
        w = self.stored(x.shape[1], x.shape[1], *[3] * self.rank, scale=3.0**-self.rank)
        return sw.relu(self.pick([x, self.affine(x)]) + sw.conv(x, w, padding=1))

    def pool(self, x):
        return self.pick([sw.max_pool, sw.avg_pool, sw.lp_pool])(x, 2, stride=self.pick([1, 2]), padding="same")

    def excite(self, x):
        space, channels = tuple(range(2, x.ndim)), x.shape[1]
        if self.rng.random() < 0.5:
            return x * sw.sigmoid(
                sw.conv(x.mean(space, keepdims=True), self.stored(channels, channels, *[1] * self.rank))
            )
        w = self.stored(channels, channels)
        gate = sw.sigmoid(x.mean(space) @ self.pick([w, w.T]) + self.stored(channels))
        return x * gate.reshape(*gate.shape, *[1] * self.rank) + x

    def join(self, x):
        axis = self.pick([1, 1, 0, 2]) if x.shape[1] < 12 else 2
        return np.concatenate([x, self.activation(x)], axis)

    def cut(self, x):
        return self.pick([x[:, : (x.shape[1] + 1) // 2], x[:, :, ::2], x[..., ::-1]])

    def shuffle(self, x):
        groups = 2 - x.shape[1] % 2
        return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)

    def resize(self, x):
        return sw.upsample(x, (2, *[1] * (self.rank - 1)), mode=self.pick(["nearest", "linear"]))

    def normalise(self, x):
        axis = self.pick([1, -1])
        forms = [sw.softmax(x, axis), sw.layer_norm(x, axis=axis, eps=0.1), sw.local_response_norm(x, 3)]
        centred = x - x.mean(axis, keepdims=True)
        spelled_out = centred / np.sqrt(np.square(centred).mean(axis, keepdims=True) + 0.1)
        return self.pick([*forms, spelled_out, spelled_out, x - x.sum(0), np.cumsum(x, axis)])

    def attend(self, x):
        tokens = x.reshape(x.shape[0], x.shape[1], -1).transpose(0, 2, 1)
        keys = np.tanh(tokens @ self.stored(x.shape[1], x.shape[1]) + self.stored(x.shape[1]))
        mixed = keys @ sw.softmax(tokens.swapaxes(1, 2) @ keys / x.shape[2])
        return mixed.transpose(0, 2, 1).reshape(x.shape)

    def branch_off(self, x):
        axes = tuple(self.rng.permutation(x.ndim).tolist())
        forms = [x.reshape(x.shape[0], -1), x.transpose(axes), x.transpose(axes).sum(1), x.T * 2, x.mean((0, -1))]
        self.others.append(self.pick(forms))
        return x


LAYERS = [
    *["conv", "conv_and_scales", "activation", "padded"] * 3,
    *["conv_transpose", "affine", "fixed_norm", "batch_norm", "residual", "pool", "excite", "join"],
    *["cut", "shuffle", "resize", "normalise", "attend", "branch_off", "dropout"],
]


def assert_same(got, expected, tolerance=1e-9):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def assert_optimising_changes_nothing(graph, feeds, outputs, tolerance=1e-9):
    with sw.config(optimize=False):
        expected = graph.run(feeds, outputs)
    assert_same(list(graph.run(feeds, outputs).values()), list(expected.values()), tolerance)
