"""What mixes tokens in place of attention: a short convolution, a state-space scan and the gated delta rule.

The numpy kernels go token by token. The work is that of the fused kernels of causal-conv1d, mamba-ssm and
flash-linear-attention, which save only their inputs, and go a chunk of tokens at a time: products within each chunk,
and one state between chunks. Their backward passes compute those states again.
"""

from typing import Any, NamedTuple

import numpy as np

from costmodel.columns import Number, larger, rounded, smaller
from costmodel.records import DTYPE_BYTES, Kernel
from planner.graph.ir import Array, Node
from planner.ops.elementwise import sigmoid, sum_to
from planner.ops.local_op import LocalOp
from planner.ops.op import Gradient, Work, define, streaming
from spmd_rules import ShardingError
from spmd_rules.notation import Shape, declare, rule_of
from spmd_rules.rule import Rule

SCAN_CHUNK, DELTA_CHUNK = 256, 64  # tokens, as those libraries have them by default
L2_NORM_EPS = 1e-6
_SELECTIVE_SCAN_FLOPS = 9  # for each element of the state and each token, on the vector units


def _every_gradient(kernel: Any, work: Work) -> Any:
    def gradients(node: Node) -> list[Gradient]:
        inputs = tuple(range(len(node.inputs)))
        return [Gradient(inputs, kernel, inputs, work=work)]

    return gradients


@rule_of("causal_conv")
def _causal_conv_rule(shapes: list[Shape], silu: bool = False, dilation: int = 1) -> Rule:
    """The inputs are x as [batch, seq, channels], the weight of a depthwise `Conv1d`, and optionally a bias."""
    if dilation < 1:
        raise ShardingError(f"the dilation must be at least 1, not {dilation}")
    bias = ", c" if len(shapes) > 2 else ""
    return declare(f"b s c, c () k{bias} -> b s c", shapes, whole="s k", fixed="k")


def _lags(local_op: LocalOp) -> list[int]:
    """List how many tokens each tap looks back."""
    return [tap * local_op.attrs.get("dilation", 1) for tap in reversed(range(local_op.size("k")))]


def _delayed(x: Array, tokens: int) -> Array:
    return np.pad(x, [(0, 0), (tokens, 0), (0, 0)])[:, : x.shape[1]]


def _convolved(local_op: LocalOp, x: Array, weight: Array, bias: Any = 0.0) -> Any:
    return bias + sum(_delayed(x, lag) * weight[:, 0, tap] for tap, lag in enumerate(_lags(local_op)))


def _causal_conv(local_op: LocalOp, *inputs: Array) -> Any:
    y = _convolved(local_op, *inputs)
    return y * sigmoid(y) if local_op.attrs.get("silu") else y


def _causal_conv_gradient(local_op: LocalOp, dy: Array, x: Array, weight: Array, *bias: Array) -> tuple[Array, ...]:
    if local_op.attrs.get("silu"):
        y = _convolved(local_op, x, weight, *bias)
        dy = dy * sigmoid(y) * (1 + y * sigmoid(-y))
    dx = _convolved(local_op, dy[:, ::-1], weight)[:, ::-1]
    d_weight = np.stack([(dy * _delayed(x, lag)).sum((0, 1)) for lag in _lags(local_op)], -1)[:, None]
    return dx, d_weight, *(dy.sum((0, 1)) for _ in bias)


define("causal_conv", _causal_conv, _every_gradient(_causal_conv_gradient, streaming()))


def _for_each_head(local_op: LocalOp, x: Array) -> Array:
    """Repeat what a group of heads shares."""
    return np.repeat(x, local_op.size("r"), axis=2)


def _for_each_group(local_op: LocalOp, x: Array) -> Any:
    return x.reshape(*x.shape[:2], -1, local_op.size("r"), x.shape[-1]).sum(3)


class _Product(NamedTuple):
    """A matrix product that is made once for each chunk of each of so many heads."""

    heads: Number
    m: Number
    n: Number
    k: Number


def _chunked_kernels(
    local_op: LocalOp, chunks: Number, launches: list[list[_Product]], nbytes: list[Number]
) -> list[Kernel]:
    """Make one kernel for each list of products. It has the efficiency of the first."""
    kernels = []
    for products, traffic in zip(launches, nbytes):
        flops = sum([2.0 * chunks * heads * m * n * k for heads, m, n, k in products])
        heads, m, n, k = products[0]
        shape = tuple(larger(1, rounded(size)) for size in (chunks * heads, m, n, k))
        kernels.append(Kernel("matmul", flops, traffic, local_op.dtype, shape))
    return kernels


def _with_backward(forward: Any) -> Work:
    """Backward runs all but the last kernel again, and then two products and twice the traffic for each of them."""

    def work(local_op: LocalOp, nbytes: float) -> list[Kernel]:
        kernels: list[Kernel] = forward(local_op, sum(local_op.input_nbytes) + sum(local_op.output_nbytes))
        return kernels[:-1] + kernels * 2

    return work


def _product_flops(work: Work) -> Any:
    return lambda local_op: sum([kernel.flops for kernel in work(local_op, 0.0) if kernel.kind == "matmul"])


@rule_of("state_space_scan")
def _state_space_rule(shapes: list[Shape], chunk: int = SCAN_CHUNK) -> Rule:
    """The inputs are Mamba's x, time step, A, B, C and D. Groups of heads share B and C. Mamba-1's A is a matrix.

    state = exp(step A) state + step x B', and y = state C + D x.
    """
    rate = "(g r) n" if len(shapes[2]) == 2 else "(g r)"
    notation = f"b s (g r) p, b s (g r), {rate}, b s g n, b s g n, (g r) -> b s (g r) p"
    return declare(notation, shapes, whole="s n", sizes={"g": shapes[3][2]})


def _scan_states(x: Array, step: Array, rate: Array, write: Array) -> tuple[Array, Array]:
    """Return each token's decay, and the state before each token and after the last, as [batch, seq, head, p, n]."""
    decay = np.exp(step[..., None] * rate.reshape(len(rate), -1))[:, :, :, None]
    states = np.zeros((len(x), x.shape[1] + 1, *x.shape[2:], write.shape[-1]))
    states[:, 1:] = (step[..., None] * x)[..., None] * write[:, :, :, None]
    for t in range(1, x.shape[1]):
        states[:, t + 1] += decay[:, t] * states[:, t]
    return decay, states


def _state_space(local_op: LocalOp, x: Array, step: Array, rate: Array, write: Array, read: Array, skip: Array) -> Any:
    _, states = _scan_states(x, step, rate, _for_each_head(local_op, write))
    return (states[:, 1:] @ _for_each_head(local_op, read)[..., None])[..., 0] + skip[:, None] * x


def _state_space_gradient(
    local_op: LocalOp, dy: Array, x: Array, step: Array, rate: Array, write: Array, read: Array, skip: Array
) -> tuple[Array, ...]:
    write, read, rates = _for_each_head(local_op, write), _for_each_head(local_op, read), rate.reshape(len(rate), -1)
    decay, states = _scan_states(x, step, rate, write)
    d_states = dy[..., None] * read[:, :, :, None]
    for t in reversed(range(x.shape[1] - 1)):
        d_states[:, t] += decay[:, t + 1] * d_states[:, t + 1]
    d_exponent = (d_states * states[:, :-1] * decay).sum(3)
    d_written = (d_states @ write[..., None])[..., 0]
    return (
        d_written * step[..., None] + dy * skip[:, None],
        (d_written * x).sum(-1) + (d_exponent * rates).sum(-1),
        sum_to(d_exponent * step[..., None], rates.shape).reshape(rate.shape),
        _for_each_group(local_op, ((step[..., None] * x)[:, :, :, None] @ d_states)[:, :, :, 0]),
        _for_each_group(local_op, (dy[:, :, :, None] @ states[:, 1:])[:, :, :, 0]),
        (dy * x).sum((0, 1, 3)),
    )


def _state_space_work(local_op: LocalOp, nbytes: float) -> list[Kernel]:
    tokens, groups, p, n = local_op.size("b") * local_op.size("s"), *map(local_op.size, "gpn")
    heads = groups * local_op.size("r")
    if len(local_op.node.inputs[2].dims) == 2:  # with a decay for each state, there are no products to form
        return [Kernel("memory", _SELECTIVE_SCAN_FLOPS * tokens * heads * p * n, nbytes, local_op.dtype)]
    length = smaller(local_op.attrs.get("chunk", SCAN_CHUNK), local_op.size("s"))
    chunks = tokens / length
    states_nbytes = chunks * heads * p * n * DTYPE_BYTES["fp32"]
    scores_nbytes = chunks * groups * length * length * DTYPE_BYTES["fp32"]
    x_nbytes, _, _, write_nbytes, read_nbytes, _ = local_op.input_nbytes
    own_states, scores, outputs = _chunked_kernels(
        local_op,
        chunks,
        [
            [_Product(heads, p, n, length)],
            [_Product(groups, length, length, n)],
            [_Product(heads, length, p, n), _Product(heads, length, p, length / 2)],
        ],
        [
            x_nbytes + write_nbytes + states_nbytes,
            write_nbytes + read_nbytes + scores_nbytes,
            nbytes - write_nbytes + states_nbytes + scores_nbytes,
        ],
    )
    passing_states = Kernel("memory", 0.0, 2 * states_nbytes, local_op.dtype)
    return [own_states, passing_states, scores, outputs]


define(
    "state_space_scan",
    _state_space,
    _every_gradient(_state_space_gradient, _with_backward(_state_space_work)),
    work=_state_space_work,
    flops=_product_flops(_state_space_work),
)


@rule_of("gated_delta_rule")
def _delta_rule(shapes: list[Shape]) -> Rule:
    """The inputs are q, k, v, the log of the decay, and beta. Groups of heads share q and k, which are normalised.

    The state decays, for each head or for each feature of its keys, and then moves what it holds for the key a share
    beta of the way to the value. The result is what it then holds for the query, over the root of the keys' size.
    """
    decay = "b s (g r) d" if len(shapes[3]) == 4 else "b s (g r)"
    notation = f"b s g d, b s g d, b s (g r) e, {decay}, b s (g r) -> b s (g r) e"
    return declare(notation, shapes, whole="s d", sizes={"g": shapes[0][2]})


def _inverse_length(x: Array) -> Any:
    return ((x * x).sum(-1, keepdims=True) + L2_NORM_EPS) ** -0.5


def _through_unit_length(x: Array, d_unit: Array) -> Any:
    gain = _inverse_length(x)
    return gain * (d_unit - x * gain**2 * (d_unit * x).sum(-1, keepdims=True))


def _delta_states(k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, Array, Array]:
    """Return each token's decay, its error, and the state before each token and after the last."""
    decay, errors = np.exp(log_decay).reshape(*beta.shape, -1, 1), np.zeros(v.shape)
    states = np.zeros((len(k), k.shape[1] + 1, *k.shape[2:], v.shape[-1]))
    for t in range(k.shape[1]):
        decayed = decay[:, t] * states[:, t]
        errors[:, t] = v[:, t] - (k[:, t, :, None] @ decayed)[:, :, 0]
        states[:, t + 1] = decayed + (beta[:, t, :, None] * k[:, t])[..., None] * errors[:, t, :, None]
    return decay, errors, states


def _gated_delta_rule(local_op: LocalOp, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> Any:
    q, k = (_for_each_head(local_op, x * _inverse_length(x)) for x in (q, k))
    *_, states = _delta_states(k, v, log_decay, beta)
    return (q[:, :, :, None] @ states[:, 1:])[:, :, :, 0] * q.shape[-1] ** -0.5


def _gated_delta_rule_gradient(
    local_op: LocalOp, dy: Array, given_q: Array, given_k: Array, v: Array, log_decay: Array, beta: Array
) -> tuple[Array, ...]:
    q, k = (_for_each_head(local_op, x * _inverse_length(x)) for x in (given_q, given_k))
    decay, errors, states = _delta_states(k, v, log_decay, beta)
    dy = dy * q.shape[-1] ** -0.5
    dk, dv, d_log_decay, d_beta = (np.zeros(x.shape) for x in (k, v, k, beta))
    d_state = np.zeros(states[:, 0].shape)
    for t in reversed(range(k.shape[1])):
        d_state += q[:, t, ..., None] * dy[:, t, :, None]
        d_update, decayed = (k[:, t, :, None] @ d_state)[:, :, 0], decay[:, t] * states[:, t]
        d_beta[:, t], dv[:, t] = (d_update * errors[:, t]).sum(-1), d_update * beta[:, t, :, None]
        update = beta[:, t, :, None] * errors[:, t]
        dk[:, t] = (d_state @ update[..., None] - decayed @ dv[:, t, ..., None])[..., 0]
        d_decayed = d_state - k[:, t, ..., None] * dv[:, t, :, None]
        d_log_decay[:, t], d_state = (d_decayed * decayed).sum(-1), d_decayed * decay[:, t]
    dq = (states[:, 1:] @ dy[..., None])[..., 0]
    return (
        _through_unit_length(given_q, _for_each_group(local_op, dq)),
        _through_unit_length(given_k, _for_each_group(local_op, dk)),
        dv,
        d_log_decay if log_decay.ndim == k.ndim else d_log_decay.sum(-1),
        d_beta,
    )


def _gated_delta_rule_work(local_op: LocalOp, nbytes: float) -> list[Kernel]:
    """Its kernels solve for each chunk's updates, pass the state from chunk to chunk, and read it with the queries."""
    tokens, heads = local_op.size("b") * local_op.size("s"), local_op.size("g") * local_op.size("r")
    d, e, length = local_op.size("d"), local_op.size("e"), smaller(DELTA_CHUNK, local_op.size("s"))
    element = DTYPE_BYTES[local_op.dtype]
    keys_nbytes, values_nbytes, scores_nbytes = (tokens * heads * width * element for width in (d, e, length))
    states_nbytes = tokens / length * heads * d * e * element
    unit_lengths = Kernel("memory", 0.0, 2 * sum(local_op.input_nbytes[:2]), local_op.dtype)
    return [
        unit_lengths,
        *_chunked_kernels(
            local_op,
            tokens / length,
            [
                [_Product(heads, length, length, d)],
                [_Product(heads, length, d + e, length)],
                [_Product(heads, length, e, d), _Product(heads, d, e, length)],
                [_Product(heads, length, e + length, d), _Product(heads, length, e, length)],
            ],
            [
                keys_nbytes + 3 * scores_nbytes,
                2 * (keys_nbytes + values_nbytes) + scores_nbytes,
                2 * (keys_nbytes + values_nbytes) + states_nbytes,
                nbytes + states_nbytes,
            ],
        ),
    ]


define(
    "gated_delta_rule",
    _gated_delta_rule,
    _every_gradient(_gated_delta_rule_gradient, _with_backward(_gated_delta_rule_work)),
    work=_gated_delta_rule_work,
    flops=_product_flops(_gated_delta_rule_work),
)
