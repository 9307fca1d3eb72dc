"""The Triton programs. Importing this needs Triton, so go through `triton_kernel.programs()`.

Rows are sorted by member, and `starts[m]` is where member m's begin. Every launch has a size that depends on the
shapes alone, and the programs read the rest on the device. Nothing uses atomics, so results repeat bit for bit.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, assignment, misc, var-annotated"
import triton
import triton.language as tl


@triton.jit
def _span(member, starts, rows):
    """The member's first row and its end. Without `starts`, each member has `rows` of its own, counted from 0."""
    if starts is not None:
        return tl.load(starts + member), tl.load(starts + member + 1)
    else:
        return member * 0, member * 0 + rows


@triton.jit
def _place(matrix, strides, member, row, end, WIDTH: tl.constexpr, ROOM: tl.constexpr):
    """Where these rows are, and which of the tile's elements exist. `strides` are of members, rows and columns."""
    column = tl.arange(0, ROOM)[None, :]
    at = member * strides[0] + row[:, None] * strides[1] + column * strides[2]
    return matrix + at, (row[:, None] < end) & (column < WIDTH)


@triton.jit
def _cells(weight, unit, UNITS: tl.constexpr, WIDTH: tl.constexpr, ROOM: tl.constexpr):
    column = tl.arange(0, ROOM)[None, :]
    return weight + unit[:, None] * WIDTH + column, (unit[:, None] < UNITS) & (column < WIDTH)


@triton.jit
def _load_layers(weights, biases, strides, member, WIDTHS: tl.constexpr, ROOMS: tl.constexpr):
    matrices, vectors = (), ()
    for i in tl.static_range(len(weights)):
        unit = tl.arange(0, ROOMS[i + 1])
        at, inside = _cells(weights[i] + member * strides[2 * i], unit, WIDTHS[i + 1], WIDTHS[i], ROOMS[i])
        vector = tl.zeros(unit.shape, tl.float32)
        if biases[i] is not None:
            vector = tl.load(biases[i] + member * strides[2 * i + 1] + unit, unit < WIDTHS[i + 1], 0.0)
        matrices, vectors = matrices + (tl.load(at, inside, 0.0),), vectors + (vector,)
    return matrices, vectors


@triton.jit
def _times(left, right, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    """A column of padding is zero times the input, which is NaN for an infinite one."""
    real = tl.arange(0, right.shape[1])[None, :] < WIDTH
    return tl.where(real, tl.dot(left, right, input_precision=PRECISION), 0.0)


@triton.jit
def _activation(z, grad, NAME: tl.constexpr):
    """Its value at `z`, and the gradient of `z` if the value's is `grad`. The compiler drops the one that is unused."""
    value = z
    if NAME == "relu":
        value, grad = tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, grad)  # these let a NaN through, as torch does
    elif NAME == "tanh":  # near zero the series has the digits that the difference loses
        series = z * (1 - z * z * (1 / 3 - z * z * (2 / 15 - z * z * (17 / 315))))
        value = tl.where(tl.abs(z) < 0.15, series, 2 * tl.sigmoid(2 * z) - 1)
        grad *= 1 - value * value
    elif NAME == "sigmoid":
        value = tl.sigmoid(z)
        grad *= value * (1 - value)
    elif NAME == "silu":
        value = z * tl.sigmoid(z)
        grad *= tl.sigmoid(z) * (1 + z - value)
    return value, grad


@triton.jit
def chain_forward(
    x, x_strides, y, y_strides, weights, biases, strides, starts, rows,
    WIDTHS: tl.constexpr, ROOMS: tl.constexpr, ACTIVATIONS: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """All the layers of one member, whose weights stay in registers. ROOMS are the WIDTHS, padded for `tl.dot`."""
    member = tl.program_id(0).to(tl.int64)
    matrices, vectors = _load_layers(weights, biases, strides, member, WIDTHS, ROOMS)
    first, end = _span(member, starts, rows)
    first += tl.program_id(1) * TILE
    while first < end:
        row = first + tl.arange(0, TILE)
        at, inside = _place(x, x_strides, member, row, end, WIDTHS[0], ROOMS[0])
        h = tl.load(at, inside, 0.0)
        for i in tl.static_range(len(weights)):
            h = _times(h, tl.trans(matrices[i]), WIDTHS[i + 1], PRECISION) + vectors[i][None, :]
            h = _activation(h, h, tl.constexpr(ACTIVATIONS[i]))[0]
        at, inside = _place(y, y_strides, member, row, end, WIDTHS[len(weights)], ROOMS[len(weights)])
        tl.store(at, h, inside)
        first += tl.num_programs(1) * TILE


@triton.jit
def chain_backward(
    x, x_strides, y_grad, y_strides, weights, biases, strides, starts, rows,
    x_grad, x_grad_strides, weight_grads, bias_grads, stride,
    WIDTHS: tl.constexpr, ROOMS: tl.constexpr, ACTIVATIONS: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One member's gradients, summed over its rows in order. Computing the activations again beats reading them."""
    member = tl.program_id(0).to(tl.int64)
    matrices, vectors = _load_layers(weights, biases, strides, member, WIDTHS, ROOMS)
    matrix_sums, vector_sums = (), ()
    for i in tl.static_range(len(weights)):
        matrix_sums += (tl.zeros_like(matrices[i]),)
        vector_sums += (tl.zeros_like(vectors[i]),)
    first, end = _span(member, starts, rows)
    while first < end:
        row = first + tl.arange(0, TILE)
        at, inside = _place(x, x_strides, member, row, end, WIDTHS[0], ROOMS[0])
        inputs, sums = (tl.load(at, inside, 0.0),), ()
        for i in tl.static_range(len(weights) - 1):
            sums += (_times(inputs[i], tl.trans(matrices[i]), WIDTHS[i + 1], PRECISION) + vectors[i][None, :],)
            inputs += (_activation(sums[i], sums[i], tl.constexpr(ACTIVATIONS[i]))[0],)
        at, inside = _place(y_grad, y_strides, member, row, end, WIDTHS[len(weights)], ROOMS[len(weights)])
        grad, new_matrices, new_vectors = tl.load(at, inside, 0.0), (), ()
        for i in tl.static_range(len(weights) - 1, -1, -1):
            new_matrices = (
                tl.dot(tl.trans(grad), inputs[i], matrix_sums[i], input_precision=PRECISION),
            ) + new_matrices
            new_vectors = (vector_sums[i] + tl.sum(grad, 0),) + new_vectors
            grad = _times(grad, matrices[i], WIDTHS[i], PRECISION)
            if i > 0:
                grad = _activation(sums[i - 1], grad, tl.constexpr(ACTIVATIONS[i - 1]))[1]
        if x_grad is not None:
            at, inside = _place(x_grad, x_grad_strides, member, row, end, WIDTHS[0], ROOMS[0])
            tl.store(at, grad, inside)
        matrix_sums, vector_sums = new_matrices, new_vectors
        first += TILE
    for i in tl.static_range(len(weights)):
        unit = tl.arange(0, ROOMS[i + 1])
        if weight_grads[i] is not None:
            own, real = _cells(weight_grads[i] + member * stride, unit, WIDTHS[i + 1], WIDTHS[i], ROOMS[i])
            tl.store(own, matrix_sums[i], real)
        if bias_grads[i] is not None:
            tl.store(bias_grads[i] + member * stride + unit, vector_sums[i], unit < WIDTHS[i + 1])


@triton.jit
def product(
    x, weight, bias, y, gate, starts, weight_stride, bias_stride,
    K: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr, RELU: tl.constexpr, PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """y (rows x N) = x (rows x K) times the member's matrix: the forward if TRANSPOSED, else the input's gradient.

    With `gate`, the result is zero wherever that ReLU output was.
    """
    member = tl.program_id(0).to(tl.int64)
    first, end = _span(member, starts, 0)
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
def weight_gradient(
    x, y_grad, weight_grad, bias_grad, starts, stride,
    K: tl.constexpr, N: tl.constexpr, PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """One tile of one member's N x K gradient, summed over its rows in order. A member with no row gets zeros."""
    member = tl.program_id(0).to(tl.int64)
    first, end = _span(member, starts, 0)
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
def adam(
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
    weight, grad = tl.load(weights + at, inside).to(tl.float32), tl.load(grads + at, inside).to(tl.float32)
    if MAXIMIZE:
        grad = -grad
    if DECOUPLED:
        weight *= (1 - lr * decay).to(tl.float32)
    else:
        grad += tl.where(decay != 0, decay.to(tl.float32) * weight, 0.0)
    mean, square = tl.load(first + at, inside).to(tl.float32), tl.load(second + at, inside).to(tl.float32)
    mean += (1 - beta1).to(tl.float32) * (grad - mean)
    square = beta2.to(tl.float32) * square + (1 - beta2).to(tl.float32) * grad * grad
    weight -= step_size * mean / (tl.sqrt(square) / correction + eps.to(tl.float32))
    tl.store(weights + at, weight, inside)
    tl.store(first + at, mean, inside)
    tl.store(second + at, square, inside)


@triton.jit
def sort_labels(labels, order, back, starts, count, TILE: tl.constexpr):
    """A stable counting sort, with a program for each label. `back` has where each row went; `order` the reverse."""
    label = tl.program_id(0)
    place, first = label * 0, label * 0
    while first < count:
        row = first + tl.arange(0, TILE)
        place += tl.sum((tl.load(labels + row, row < count, label) < label).to(tl.int32))
        first += TILE
    tl.store(starts + label, place)
    first = label * 0
    while first < count:
        row = first + tl.arange(0, TILE)
        mine = tl.load(labels + row, row < count, -1) == label
        rank = place + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(order + rank, row, mine)
        tl.store(back + row, rank, mine)
        place += tl.sum(mine.to(tl.int32))
        first += TILE
