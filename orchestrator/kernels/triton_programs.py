"""The Triton programs. Importing this needs Triton, so go through `triton_kernel.programs()`.

Rows are sorted by member, and `starts[m]` is where member m's begin. Every launch has a size that depends on the
shapes alone, and the programs read the rest on the device. Nothing uses atomics, so results repeat bit for bit.
"""

import triton
import triton.language as tl


@triton.jit
def product(  # type: ignore[no-untyped-def]
    x, weight, bias, y, gate, starts, rows, weight_stride, bias_stride,
    K: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr, RELU: tl.constexpr, PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """y (rows x N) = x (rows x K) times the member's matrix: the forward if TRANSPOSED, else the input's gradient.

    Without `starts` each member has `rows`. With `gate`, the result is zero wherever that ReLU output was.
    """
    member = tl.program_id(0).to(tl.int64)
    if starts is not None:
        first, end = tl.load(starts + member), tl.load(starts + member + 1)
    else:
        first, end = member * rows, (member + 1) * rows
    first += tl.program_id(2) * TILE_ROWS
    n = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    while first < end:
        row = first + tl.arange(0, TILE_ROWS)
        total = tl.zeros((TILE_ROWS, TILE_N), tl.float32)
        for k_start in range(0, K, TILE_K):
            k = k_start + tl.arange(0, TILE_K)
            left = tl.load(x + row[:, None] * K + k[None, :], (row[:, None] < end) & (k[None, :] < K), 0.0)
            place = n[None, :] * K + k[:, None] if TRANSPOSED else k[:, None] * N + n[None, :]
            right = tl.load(weight + member * weight_stride + place, (k[:, None] < K) & (n[None, :] < N), 0.0)
            total = tl.dot(left, right, total, input_precision=PRECISION)
        if bias is not None:
            total += tl.load(bias + member * bias_stride + n, n < N, 0.0)[None, :]
        if RELU:
            total = tl.where(total < 0, 0.0, total)  # lets a NaN through, as torch does
        at, inside = row[:, None] * N + n[None, :], (row[:, None] < end) & (n[None, :] < N)
        if gate is not None:
            total = tl.where(tl.load(gate + at, inside, 0.0) <= 0, 0.0, total)
        tl.store(y + at, total, inside)
        first += tl.num_programs(2) * TILE_ROWS


@triton.jit
def weight_gradient(  # type: ignore[no-untyped-def]
    x, y_grad, weight_grad, bias_grad, starts, rows, stride,
    K: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """One tile of one member's N x K gradient, summed over its rows in order. A member with no row gets zeros."""
    member = tl.program_id(0).to(tl.int64)
    if starts is not None:
        first, end = tl.load(starts + member), tl.load(starts + member + 1)
    else:
        first, end = member * rows, (member + 1) * rows
    n = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    k = tl.program_id(2) * TILE_K + tl.arange(0, TILE_K)
    total, bias_total = tl.zeros((TILE_N, TILE_K), tl.float32), tl.zeros((TILE_N,), tl.float32)
    while first < end:
        row = first + tl.arange(0, TILE_ROWS)
        left = tl.load(y_grad + row[None, :] * N + n[:, None], (row[None, :] < end) & (n[:, None] < N), 0.0)
        right = tl.load(x + row[:, None] * K + k[None, :], (row[:, None] < end) & (k[None, :] < K), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        bias_total += tl.sum(left, 1)
        first += TILE_ROWS
    if weight_grad is not None:
        at = member * stride + n[:, None] * K + k[None, :]
        tl.store(weight_grad + at, total, (n[:, None] < N) & (k[None, :] < K))
    if bias_grad is not None:
        tl.store(bias_grad + member * stride + n, bias_total, (n < N) & (tl.program_id(2) == 0))


@triton.jit
def adam(  # type: ignore[no-untyped-def]
    weights, grads, first, second, table, steps, active, width, stride, steps_stride,
    DECOUPLED: tl.constexpr, MAXIMIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One tile of one row. `table` has lr, beta1, beta2, eps and weight_decay for each row, in float64."""
    member = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    at, inside = member * stride + column, column < width
    if active is not None:
        inside = inside & (tl.load(active + member) != 0)
    own = table + member * 5
    lr, beta1, beta2 = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    eps, decay = tl.load(own + 3), tl.load(own + 4)
    # In float32, 1 - 0.999 ** step would lose four digits.
    step = tl.load(steps + member * steps_stride).to(tl.float64)
    step_size = (lr / (1 - tl.exp(step * tl.log(beta1)))).to(tl.float32)
    correction = tl.sqrt(1 - tl.exp(step * tl.log(beta2))).to(tl.float32)
    weight, grad = tl.load(weights + at, inside, 0.0), tl.load(grads + at, inside, 0.0)
    if MAXIMIZE:
        grad = -grad
    if DECOUPLED:
        weight *= (1 - lr * decay).to(tl.float32)
    else:
        grad += tl.where(decay != 0, decay.to(tl.float32) * weight, 0.0)
    mean = tl.load(first + at, inside, 0.0)
    mean += (1 - beta1).to(tl.float32) * (grad - mean)
    square = beta2.to(tl.float32) * tl.load(second + at, inside, 0.0) + (1 - beta2).to(tl.float32) * grad * grad
    weight -= step_size * mean / (tl.sqrt(square) / correction + eps.to(tl.float32))
    tl.store(weights + at, weight, inside)
    tl.store(first + at, mean, inside)
    tl.store(second + at, square, inside)
