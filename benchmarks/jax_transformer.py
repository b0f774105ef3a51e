"""The peer: a Transformer's update in plain JAX, as one jit with donated state.

The model is fairseq's post-norm `transformer` with shared embeddings, dropout and attention dropout
of 0.1, label smoothing of 0.1, clipping and Adam. Its loss falls; it is not held to parity.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PAD = 1
Weights = dict[str, Any]


@dataclass(frozen=True)
class Size:
    layers: int = 2
    width: int = 256
    heads: int = 4
    words: int = 8192
    rows: int = 32
    length: int = 64
    bf16: bool = False


def first_weights(size: Size) -> Weights:
    random, width = np.random.default_rng(0), size.width

    def linear(inputs: int, outputs: int) -> Weights:
        matrix = random.normal(0, (2 / (inputs + outputs)) ** 0.5, (inputs, outputs))
        return {"matrix": matrix.astype(np.float32), "bias": np.zeros(outputs, np.float32)}

    def norm() -> Weights:
        return {"gain": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}

    def layer(*attentions: str) -> Weights:
        layer = {"up": linear(width, 4 * width), "down": linear(4 * width, width), "norm": norm()}
        for name in attentions:
            layer[name] = {part: linear(width, width) for part in "qkvo"} | {"norm": norm()}
        return layer

    return {
        "table": random.normal(0, width**-0.5, (size.words, width)).astype(np.float32),
        "encoder": [layer("own") for _ in range(size.layers)],
        "decoder": [layer("own", "cross") for _ in range(size.layers)],
    }


def drop(x: Array, key: Array) -> Array:
    """With 8 random bits for each element, the cheapest that XLA's generator gives."""
    return jnp.where(jax.random.bits(key, x.shape, jnp.uint8) >= 26, x * (256 / 230), 0)


def add_and_norm(weights: Weights, x: Array, y: Array, key: Array) -> Array:
    x = (x + drop(y, key)).astype(jnp.float32)
    x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    return x * weights["gain"] + weights["bias"]


def _loss_and_gradients(x: Array, table: Array, target: Array) -> tuple[Array, tuple[Any, ...]]:
    share, other = (target != PAD) / (target != PAD).sum(), 0.1 / (len(table) - 1)
    logits = (x @ table.T).astype(jnp.float32)
    total = jax.nn.logsumexp(logits, -1)
    # The logits' sum, without a pass over them.
    summed = x.astype(jnp.float32) @ table.astype(jnp.float32).sum(0)
    of_target = jnp.take_along_axis(logits, target[:, None], 1)[:, 0]
    each = total - (0.9 - other) * of_target - other * summed
    wanted = jnp.where(target[:, None] == jnp.arange(len(table)), 0.9, other)
    grad = ((jnp.exp(logits - total[:, None]) - wanted) * share[:, None]).astype(x.dtype)
    return each @ share, (grad @ table, grad.T @ x, None)


smoothed_loss = jax.custom_vjp(lambda x, table, target: _loss_and_gradients(x, table, target)[0])
# Nothing scales the loss afterwards.
smoothed_loss.defvjp(_loss_and_gradients, lambda gradients, upstream: gradients)


class Transformer:
    """Activations are [row x place, channel]."""

    def __init__(self, size: Size) -> None:
        self.size, self.dtype = size, jnp.bfloat16 if size.bf16 else jnp.float32
        half = size.width // 2
        rates = np.exp(np.arange(half) * -np.log(1e4) / (half - 1))
        angles = np.arange(2, size.length + 2)[:, None] * rates
        self.positions = np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float32)

    def dense(self, weights: Weights, x: Array) -> Array:
        matrix, bias = (weights[name].astype(self.dtype) for name in ("matrix", "bias"))
        return x.astype(self.dtype) @ matrix + bias

    def attend(self, weights: Weights, x: Array, memory: Array, seen: Array, keys: Array) -> Array:
        size, channels = self.size, self.size.width // self.size.heads

        def by_head(name: str, of: Array) -> Array:
            projected = self.dense(weights[name], of)
            return projected.reshape(size.rows, -1, size.heads, channels).transpose(0, 2, 1, 3)

        queries = by_head("q", x) * channels**-0.5
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries, by_head("k", memory)).astype(jnp.float32)
        probabilities = jax.nn.softmax(jnp.where(seen, scores, -1e9)).astype(self.dtype)
        mixed = jnp.einsum("bhqk,bhkd->bhqd", drop(probabilities, keys[0]), by_head("v", memory))
        output = self.dense(weights["o"], mixed.transpose(0, 2, 1, 3).reshape(x.shape))
        return add_and_norm(weights["norm"], x, output, keys[1])

    def stack(
        self, layers: list[Weights], x: Array, key: Array, seen: Array, *source: Array
    ) -> Array:
        for weights, layer_key in zip(layers, jax.random.split(key, len(layers)), strict=True):
            keys = jax.random.split(layer_key, 5)
            x = self.attend(weights["own"], x, x, seen, keys[:2])
            if source:
                x = self.attend(weights["cross"], x, *source, keys[2:4])
            hidden = jax.nn.relu(self.dense(weights["up"], x))
            x = add_and_norm(weights["norm"], x, self.dense(weights["down"], hidden), keys[4])
        return x

    def loss(self, weights: Weights, batch: tuple[Array, ...], key: Array) -> Array:
        (source, previous, target), keys = batch, jax.random.split(key, 4)
        table, width = weights["table"], self.size.width

        def embed(tokens: Array, key: Array) -> Array:
            return drop((table[tokens] * width**0.5 + self.positions).reshape(-1, width), key)

        real = (source != PAD)[:, None, None]
        past = (previous != PAD)[:, None, None] & np.tri(self.size.length, dtype=bool)
        memory = self.stack(weights["encoder"], embed(source, keys[0]), keys[1], real)
        x = self.stack(weights["decoder"], embed(previous, keys[2]), keys[3], past, memory, real)
        return smoothed_loss(x.astype(self.dtype), table.astype(self.dtype), target.ravel())

    def update(self, state: tuple[Any, ...], batch: tuple[Array, ...]) -> tuple[Any, Array]:
        weights, means, squares, count = state
        key = jax.random.key(count, impl="unsafe_rbg")
        loss, grads = jax.value_and_grad(self.loss)(weights, batch, key)
        norm = jnp.sqrt(sum((grad * grad).sum() for grad in jax.tree.leaves(grads)))
        clip, count = jnp.minimum(1, 1 / (norm + 1e-6)), count + 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * clip * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.98 * v + 0.02 * (clip * g) ** 2, squares, grads)
        rate = 1e-3 * jnp.sqrt(1 - 0.98**count) / (1 - 0.9**count)
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), weights, means, squares
        )
        return (weights, means, squares, count), loss


def build(size: Size) -> tuple[Any, tuple[Any, ...], tuple[Array, ...]]:
    """The update, its first state, and a batch."""
    weights = jax.device_put(first_weights(size))
    moments = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    tokens = jnp.asarray(np.tile(np.arange(size.length, dtype=np.int32) + 2, (size.rows, 1)))
    update = jax.jit(Transformer(size).update, donate_argnums=0)
    return update, (weights, *moments, jnp.int32(0)), (tokens,) * 3
