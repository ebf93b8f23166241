"""Time JAX on one case, the whole step under one `jit`. The models mirror `workloads.py`."""

import json
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax, nn
from safetensors import safe_open

import timing

Params = dict[str, Array]
# Each weight with its two moments, and the step count.
State = tuple[dict[str, tuple[Array, Array, Array]], Array]

args = timing.parser(["compiled"]).parse_args()
jax.config.update("jax_platforms", args.device)
if args.device == "cuda":
    jax.config.update("jax_default_matmul_precision", "highest" if args.precision == "f32" else "tensorfloat32")
with safe_open(args.case, "np") as file:
    meta = file.metadata()
    tensors = {key: jnp.asarray(file.get_tensor(key)) for key in file.offset_keys()}
sizes, spec = json.loads(meta["sizes"]), json.loads(meta["optimizer"])


def product(f: Callable[..., Array], *factors: Array) -> Array:
    """`f` at the chosen precision, with a result in float32."""
    dtype = jnp.bfloat16 if args.precision == "bf16" else jnp.float32
    return f(*(x.astype(dtype) for x in factors)).astype(jnp.float32)


def linear(p: Params, name: str, x: Array) -> Array:
    return product(jnp.matmul, x, p[f"{name}.weight"].T) + p.get(f"{name}.bias", 0.0)


def norm(p: Params, name: str, x: Array, axes: tuple[int, ...]) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-5)
    return centred * scale * p[f"{name}.weight"] + p[f"{name}.bias"]


def conv_norm(p: Params, conv: str, bn: str, x: Array, stride: int = 1) -> Array:
    weight = p[f"{conv}.weight"]
    padding = [(weight.shape[0] // 2,) * 2] * 2
    layouts = ("NHWC", "HWIO", "NHWC")
    x = product(
        lambda x, w: lax.conv_general_dilated(x, w, (stride,) * 2, padding, dimension_numbers=layouts), x, weight
    )
    return norm(p, bn, x, (0, 1, 2))


def cross_entropy(logits: Array, y: Array) -> Array:
    return -jnp.take_along_axis(nn.log_softmax(logits), y[..., None], -1).mean()


def tiny(p: Params, x: Array, y: Array) -> Array:
    return jnp.square(linear(p, "fc3", jnp.tanh(linear(p, "fc2", jnp.tanh(linear(p, "fc1", x))))) - y).mean()


def mlp(p: Params, x: Array, y: Array) -> Array:
    return cross_entropy(linear(p, "fc3", nn.relu(linear(p, "fc2", nn.relu(linear(p, "fc1", x))))), y)


def cnn(p: Params, x: Array, y: Array) -> Array:
    x = x.transpose(0, 2, 3, 1)
    for i in (1, 2):
        x = nn.relu(conv_norm(p, f"conv{i}", f"bn{i}", x))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    return cross_entropy(linear(p, "fc2", nn.relu(linear(p, "fc1", x))), y)


def resnet(p: Params, x: Array, y: Array) -> Array:
    x = nn.relu(conv_norm(p, "conv1", "bn1", x.transpose(0, 2, 3, 1)))
    for b in (f"blocks.{i}" for i in range(8)):
        stride = 2 if f"{b}.downsample.0.weight" in p else 1
        skip = conv_norm(p, f"{b}.downsample.0", f"{b}.downsample.1", x, stride) if stride == 2 else x
        x = nn.relu(conv_norm(p, f"{b}.conv1", f"{b}.bn1", x, stride))
        x = nn.relu(conv_norm(p, f"{b}.conv2", f"{b}.bn2", x) + skip)
    return cross_entropy(linear(p, "fc", x.mean((1, 2))), y)


def gpt(p: Params, x: Array, y: Array) -> Array:
    x = p["tokens.weight"][x] + p["positions.weight"]
    for b in (f"blocks.{i}" for i in range(sizes["layers"])):
        qkv = linear(p, f"{b}.qkv", norm(p, f"{b}.ln1", x, (-1,))).reshape(*y.shape, 3, sizes["heads"], -1)
        mixed = product(partial(nn.dot_product_attention, is_causal=True), qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2])
        x = x + linear(p, f"{b}.proj", mixed.reshape(x.shape))
        x = x + linear(p, f"{b}.down", nn.gelu(linear(p, f"{b}.up", norm(p, f"{b}.ln2", x, (-1,)))))
    return cross_entropy(linear(p, "head", norm(p, "ln", x, (-1,))), y)


def lstm_cell(recurrent: Array, state: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
    h, c = state
    i, f, g, o = jnp.split(gates + product(jnp.matmul, h, recurrent.T), 4, -1)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    h = nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def lstm(p: Params, x: Array, y: Array) -> Array:
    x = p["tokens.weight"][x.T]
    zeros = jnp.zeros((sizes["batch"], sizes["hidden"]))
    for i in range(sizes["layers"]):
        gates = product(jnp.matmul, x, p[f"lstm.weight_ih_l{i}"].T) + p[f"lstm.bias_ih_l{i}"] + p[f"lstm.bias_hh_l{i}"]
        _, x = lax.scan(partial(lstm_cell, p[f"lstm.weight_hh_l{i}"]), (zeros, zeros), gates)
    return cross_entropy(linear(p, "head", x), y.T)


def nnue(p: Params, us: Array, them: Array, y: Array) -> Array:
    def accumulate(ids: Array) -> Array:
        rows = jnp.arange(len(ids))[:, None]
        return jnp.zeros((len(ids), sizes["features"])).at[rows, ids].add((ids >= 0) * 1.0) @ p["table"] + p["bias"]

    hidden = jnp.square(jnp.clip(jnp.concatenate([accumulate(us), accumulate(them)], 1), 0, 1))
    return jnp.square(nn.sigmoid(linear(p, "out", hidden)) - y).mean()


def update(w: Array, m: Array, v: Array, g: Array, t: Array) -> tuple[Array, Array, Array]:
    if spec["name"] == "SGD":
        m = spec["momentum"] * m + g
        return w - spec["lr"] * m, m, v
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    direction = m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w - spec["lr"] * (direction + spec.get("weight_decay", 0.0) * w), m, v


loss_of = {f.__name__: f for f in (tiny, mlp, cnn, resnet, gpt, lstm, nnue)}[meta["workload"]]
batch = {k.removeprefix("input."): v for k, v in tensors.items() if k.startswith("input.")}
weights = {
    k.removeprefix("param."): v.transpose(2, 3, 1, 0) if v.ndim == 4 else v
    for k, v in tensors.items()
    if k.startswith("param.") and "running_" not in k and "num_batches" not in k
}
state = ({k: (w, jnp.zeros_like(w), jnp.zeros_like(w)) for k, w in weights.items()}, jnp.float32(1))


@partial(jax.jit, donate_argnums=0)
def train(state: State, batch: Params) -> tuple[State, Array]:
    slots, t = state
    loss, grads = jax.value_and_grad(loss_of)({k: slot[0] for k, slot in slots.items()}, **batch)
    return ({k: update(*slot, grads[k], t) for k, slot in slots.items()}, t + 1), loss


def step() -> float:
    global state
    state, loss = train(state, batch)
    return float(loss)


timing.report(step, args.seconds)
