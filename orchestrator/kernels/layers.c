/* Linear layers with ReLUs and dropout between them, forward and backward, one member after another.
 *
 * For small members BLAS spends longer entering a product than computing it, and every layer sends all members'
 * activations through memory. Here a member goes through all its layers while it is in the cache, on exactly its own
 * rows. One thread does all of a member, so the result does not depend on the number of threads.
 *
 * native.py compiles this for AVX2 or AVX-512, with BITS 32 or 64. c_kernel.py checks every shape before a call.
 */
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

enum {
    BLOCK = 128,       /* rows in one sweep of the backward */
    RUN = 1024,        /* rows in one sweep of the forward, which stay in the cache from layer to layer */
    SPAN = 1 << 14,    /* rows whose sweeps are summed in turn; rounding would grow with more */
    FEW_ROWS = 8,      /* fewer do not repay transposing the weights */
    MEMBER_COST = 8,   /* of reading a member's weights, in rows */
};

typedef struct {
    const real *weight, *bias;         /* of member 0: out x in, and out or NULL */
    size weight_stride, bias_stride;   /* to the next member's */
    size weight_grad, bias_grad;       /* where in a member's row of the gradient; -1 if frozen */
    size in, out, relu;                /* the last layer has no ReLU */
    size room;                         /* the largest `out` of this layer in any member */
    double dropout;                    /* the rate, after the ReLU */
} Layer;

typedef struct {
    const Layer *layers;
    size depth, layers_stride;   /* to the next member's layers: 0 unless they differ in width or dropout */
    size members, grad_stride;
    size inputs;                 /* the row length of x_grad, of which a narrow member uses the start */
    size hidden_width, widest, most_weights;
    Pool pool;
} Net;

typedef struct {
    real *first;
    size member_stride, row_stride;
} Rows;

typedef struct {
    const Net *net;
    const size *starts;   /* each member's first row, and the end; NULL if every member has `rows` */
    const char *active;   /* a backward gives zeros to the members without this flag; NULL for all */
    size rows, all_rows;
    Rows x, y;                        /* in the backward, y is the output's gradient */
    real *hidden;                     /* all_rows x room for each layer but the last, one after another */
    const uint64_t *seed;             /* for dropout */
    real *grad, *x_grad;              /* NULL if not wanted */
    int backward, failed;
} Call;

/* c (m x n) = start + a (m x k) b (k x n), then ReLU, or `scale` times ReLU's derivative at `gate`.
 * Rows of b and c are contiguous, and `gate` is laid out like c.
 */
typedef struct {
    size m, n, k;
    const real *a;
    size a_row, a_column;
    const real *b;
    size b_row;
    real *c;
    const real *start;
    size start_row;
    const real *gate;
    size relu, c_row;
    real scale;
} Product;

/* `rows` x `vectors` of c, from row i and column j, held in registers. A single vector may be partial. */
INLINE void tile(const Product *p, size i, size j, const int rows, const int vectors) {
    const int masked = vectors == 1;
    const size count = masked ? MIN(p->n - j, LANES) : LANES, a_row = p->a_row;
    const Mask mask = first_lanes(count);
    const vector zero = V(setzero)();
    vector sum[8][4];
    EACH(r, rows) EACH(v, vectors) sum[r][v] = zero;
    const real *a = p->a + i * a_row, *b = p->b + j;
    for (size k = p->k; k; k--, a += p->a_column, b += p->b_row) {
        vector left[8];
        EACH(r, rows) left[r] = V(set1)(a[r * a_row]);
        EACH(v, vectors) {
            const vector right = load(b + v * LANES, masked, mask);
            EACH(r, rows) sum[r][v] = V(fmadd)(left[r], right, sum[r][v]);
        }
    }
    if (p->start) {   /* last, or each small term would be rounded to the size of a running total */
        EACH(r, rows) EACH(v, vectors) sum[r][v] += load(p->start + (i + r) * p->start_row + j + v * LANES, masked, mask);
    }
    /* Both let a NaN through, as torch does. */
    if (p->relu) {
        EACH(r, rows) EACH(v, vectors) sum[r][v] = V(max)(zero, sum[r][v]);
    } else if (p->gate) {
        EACH(r, rows) EACH(v, vectors) {
            sum[r][v] = gated(sum[r][v] * p->scale, load(p->gate + (i + r) * p->c_row + j + v * LANES, masked, mask));
        }
    }
    real *c = p->c + i * p->c_row + j;
    EACH(r, rows) EACH(v, vectors) store(c + r * p->c_row + v * LANES, sum[r][v], count);
}

static __attribute__((noinline)) void multiply(const Product *given) {
    const Product own = *given, *p = &own;
    size i, j = 0;
    for (; j + 4 * LANES <= p->n; j += 4 * LANES) {
        for (i = 0; WIDE && i + 6 <= p->m; i += 6) tile(p, i, j, 6, 4);   /* AVX-512 has twice the registers */
        for (; i + 3 <= p->m; i += 3) tile(p, i, j, 3, 4);
        if (p->m - i == 2) tile(p, i, j, 2, 4);
        if (p->m - i == 1) tile(p, i, j, 1, 4);
    }
    for (; j + 2 * LANES <= p->n; j += 2 * LANES) {
        for (i = 0; WIDE && i + 8 <= p->m; i += 8) tile(p, i, j, 8, 2);
        for (; i + 4 <= p->m; i += 4) tile(p, i, j, 4, 2);
        for (; i < p->m; i++) tile(p, i, j, 1, 2);
    }
    for (; j < p->n; j += LANES) {
        for (i = 0; i + 8 <= p->m; i += 8) tile(p, i, j, 8, 1);
        for (; i < p->m; i++) tile(p, i, j, 1, 1);
    }
}

/* to[n * to_stride] = one . many[n * many_stride], for n below count. */
static void dots(const real *one, const real *many, size many_stride, size count, size k, real *to, size to_stride) {
    const size whole = k - k % LANES;
    const Mask mask = first_lanes(k % LANES);
    for (size n = 0; n < count; n += 4) {
        const real *row[4];
        vector sum[4];
        EACH(r, 4) row[r] = many + MIN(n + r, count - 1) * many_stride, sum[r] = V(setzero)();
        for (size i = 0; i < whole; i += LANES) {
            EACH(r, 4) sum[r] = V(fmadd)(V(loadu)(one + i), V(loadu)(row[r] + i), sum[r]);
        }
        if (whole < k) {
            EACH(r, 4) sum[r] = V(fmadd)(load(one + whole, 1, mask), load(row[r] + whole, 1, mask), sum[r]);
        }
        real total[4];
        add_up(sum, total);
        EACH(r, 4) if (n + r < count) to[(n + r) * to_stride] = total[r];
    }
}

static void transpose(const real *from, size rows, size columns, real *to) {
    size r = 0;
#if BITS == 32
    /* LANES rows by 4 columns at a time. The last block of each kind may overlap the one before it. */
    for (; rows >= LANES && columns >= 4 && r < rows; r += LANES) {
        const size top = MIN(r, rows - LANES);
        for (size c = 0; c < columns; c += 4) {
            const size left = MIN(c, columns - 4);
            vector line[4];
            EACH(n, 4) line[n] = fours(from + (top + n) * columns + left, 4 * columns);
            const vector low[2] = {V(unpacklo)(line[0], line[1]), V(unpacklo)(line[2], line[3])};
            const vector high[2] = {V(unpackhi)(line[0], line[1]), V(unpackhi)(line[2], line[3])};
            real *own = to + left * rows + top;
            V(storeu)(own, V(shuffle)(low[0], low[1], 0x44));
            V(storeu)(own + rows, V(shuffle)(low[0], low[1], 0xee));
            V(storeu)(own + 2 * rows, V(shuffle)(high[0], high[1], 0x44));
            V(storeu)(own + 3 * rows, V(shuffle)(high[0], high[1], 0xee));
        }
    }
    for (; r + 4 <= rows; r += 4) {
        size c = 0;
        for (; c + 4 <= columns; c += 4) {
            __m128 line[4];
            EACH(n, 4) line[n] = _mm_loadu_ps(from + (r + n) * columns + c);
            _MM_TRANSPOSE4_PS(line[0], line[1], line[2], line[3]);
            EACH(n, 4) _mm_storeu_ps(to + (c + n) * rows + r, line[n]);
        }
        for (; c < columns; c++) EACH(n, 4) to[c * rows + r + n] = from[(r + n) * columns + c];
    }
#endif
    for (; r < rows; r++) {
        for (size c = 0; c < columns; c++) to[c * rows + r] = from[r * columns + c];
    }
}

static real dropout_scale(const Layer *layer) { return layer->dropout < 1 ? 1 / (1 - layer->dropout) : 0; }

/* Dropout in place. An element's draw is a hash of the seed and its place in `hidden`, so no mask has to be kept: after
 * a ReLU, the backward's gate is closed wherever an element was dropped.
 */
static void drop(const Call *call, const Layer *layer, real *y, size rows) {
    const uint32_t threshold = MIN(layer->dropout * 0x1p32, UINT32_MAX);
    const real scale = dropout_scale(layer);
    const size out = layer->out, room = layer->room;
    Words lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (real *row = y; row < y + rows * room; row += room) {
        uint64_t key = *call->seed + (row - call->hidden) * 0x9e3779b97f4a7c15;   /* SplitMix64 */
        key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
        key = (key ^ key >> 27) * 0x94d049bb133111eb;
        key ^= key >> 31;
        for (size o = 0; o < out; o += LANES) {
            Words draw = (lanes + (uint32_t)(o + key)) * 0x9e3779b9u ^ (uint32_t)(key >> 32);
            draw = (draw ^ draw >> 16) * 0x85ebca6bu;   /* MurmurHash3's finaliser */
            draw = (draw ^ draw >> 13) * 0xc2b2ae35u;
            const vector kept = __builtin_convertvector(-(draw >= threshold), vector);
            const size count = MIN(out - o, LANES);
            store(row + o, load(row + o, count < LANES, first_lanes(count)) * (kept * scale), count);
        }
    }
}

/* One member's rows. */
typedef struct {
    size member, first, rows;
    real *x, *y;
} Share;

static void forward_member(const Call *call, Share share, real *scratch) {
    const Net *net = call->net;
    const real *x = share.x;
    real *hidden = call->hidden;
    size x_row = call->x.row_stride;
    const Layer *first = net->layers + share.member * net->layers_stride, *last = first + net->depth - 1;
    for (const Layer *layer = first; layer <= last; layer++) {
        const size in = layer->in, out = layer->out, rows = share.rows;
        const size y_row = layer == last ? call->y.row_stride : layer->room;
        const real *weight = layer->weight + share.member * layer->weight_stride;
        const real *bias = layer->bias ? layer->bias + share.member * layer->bias_stride : NULL;
        real *y = layer == last ? share.y : hidden + share.first * y_row;
        if (rows >= FEW_ROWS && out > 2) {
            transpose(weight, out, in, scratch);
            multiply(&(Product){rows, out, in, x, x_row, 1, scratch, out, y, bias, 0, NULL, layer->relu, y_row});
        } else {
            if (rows > out) {
                for (size o = 0; o < out; o++) dots(weight + o * in, x, x_row, rows, in, y + o, y_row);
            } else {
                for (size r = 0; r < rows; r++) dots(x + r * x_row, weight, in, out, in, y + r * y_row, 1);
            }
            for (real *row = y; row < y + rows * y_row; row += y_row) {
                for (size o = 0; o < out; o += LANES) {
                    const size count = MIN(out - o, LANES);
                    vector value = load(row + o, 1, first_lanes(count));
                    if (bias) value += load(bias + o, 1, first_lanes(count));
                    store(row + o, layer->relu ? V(max)(V(setzero)(), value) : value, count);
                }
            }
        }
        if (layer->dropout) drop(call, layer, y, rows);
        x = y, x_row = y_row, hidden += call->all_rows * y_row;
    }
}

/* to += from, in the parts of a row of the gradient that these layers write. */
static void add_gradients(const Layer *first, const Layer *last, real *to, const real *from) {
    for (const Layer *layer = first; layer <= last; layer++) {
        const size weight = layer->weight_grad, bias = layer->bias_grad;
        for (size n = 0; weight >= 0 && n < layer->out * layer->in; n++) to[weight + n] += from[weight + n];
        for (size n = 0; bias >= 0 && n < layer->out; n++) to[bias + n] += from[bias + n];
    }
}

static void backward_member(const Call *call, Share share, real *scratch) {
    static const real one = 1;
    const Net *net = call->net;
    const Layer *first = net->layers + share.member * net->layers_stride, *last = first + net->depth - 1;
    real *grad = call->grad ? call->grad + share.member * net->grad_stride : NULL;
    for (const Layer *layer = first; grad && !share.rows && layer <= last; layer++) {
        if (layer->weight_grad >= 0) memset(grad + layer->weight_grad, 0, layer->out * layer->in * sizeof(real));
        if (layer->bias_grad >= 0) memset(grad + layer->bias_grad, 0, layer->out * sizeof(real));
    }
    for (size done = 0; done < share.rows; done += BLOCK) {
        const size rows = MIN(share.rows - done, BLOCK), summed = done % SPAN;
        real *sums = done < SPAN ? grad : scratch + 2 * BLOCK * net->widest;
        size g_row = call->y.row_stride;
        const real *g = share.y + done * g_row;
        const real *hidden = call->hidden + call->all_rows * net->hidden_width;
        for (size depth = net->depth; depth--;) {
            const Layer *layer = first + depth;
            const size in = layer->in, out = layer->out, x_row = depth ? layer[-1].room : call->x.row_stride;
            if (depth) hidden -= call->all_rows * x_row;
            const real *x = (depth ? hidden + share.first * x_row : share.x) + done * x_row;
            if (grad && layer->weight_grad >= 0) {
                real *to = sums + layer->weight_grad;
                multiply(&(Product){out, in, rows, g, 1, g_row, x, x_row, to, summed ? to : NULL, in, NULL, 0, in});
            }
            if (grad && layer->bias_grad >= 0) {
                real *to = sums + layer->bias_grad;
                multiply(&(Product){1, out, rows, &one, 0, 0, g, g_row, to, summed ? to : NULL, 0, NULL, 0, out});
            }
            if (!depth && !call->x_grad) break;
            const size to_row = depth ? x_row : net->inputs;
            real *to = depth ? scratch + depth % 2 * BLOCK * net->widest : call->x_grad + (share.first + done) * to_row;
            const real *weight = layer->weight + share.member * layer->weight_stride;
            const real *gate = depth && layer[-1].relu ? x : NULL;
            const real scale = depth ? dropout_scale(layer - 1) : 1;
            multiply(&(Product){rows, in, out, g, g_row, 1, weight, in, to, NULL, 0, gate, 0, to_row, scale});
            g = to, g_row = to_row;
        }
        const int span_ends = summed + rows == SPAN || done + rows == share.rows;
        if (grad && sums != grad && span_ends) add_gradients(first, last, grad, sums);
    }
}

static size first_row(const Call *call, size member) {
    return call->starts ? call->starts[member] : member * call->rows;
}

static real *rows_of(const Call *call, Rows rows, size member) {
    return rows.first + (call->starts ? call->starts[member] * rows.row_stride : member * rows.member_stride);
}

/* The members whose middle lies in this thread's part of the whole cost. */
static void work(Call *call, size thread, size threads) {
    const Net *net = call->net;
    const size total = 2 * (first_row(call, net->members) + net->members * MEMBER_COST);
    const size sums = call->rows > SPAN ? net->grad_stride : 0;
    const size room = call->backward ? 2 * BLOCK * net->widest + sums : net->most_weights;
    real *scratch = aligned_alloc(64, (room * sizeof(real) / 64 + 1) * 64);
    if (!scratch) {
        __atomic_store_n(&call->failed, 1, __ATOMIC_RELAXED);
        return;
    }
    for (size member = 0; member < net->members; member++) {
        const size first = first_row(call, member), rows = first_row(call, member + 1) - first;
        const size middle = (2 * first + rows + (2 * member + 1) * MEMBER_COST) * threads;
        if (middle < thread * total || middle >= (thread + 1) * total) continue;
        real *x = rows_of(call, call->x, member), *y = rows_of(call, call->y, member);
        const int idle = call->active && !call->active[member];
        if (call->backward) backward_member(call, (Share){member, first, idle ? 0 : rows, x, y}, scratch);
        for (size done = 0; !call->backward && done < rows; done += RUN) {
            forward_member(call, (Share){member, first + done, MIN(rows - done, RUN), x, y}, scratch);
            x += RUN * call->x.row_stride, y += RUN * call->y.row_stride;
        }
    }
    free(scratch);
}

static void work_in_pool(void *data) {
    Call *call = data;
    work(call, call->net->pool.thread(), call->net->pool.threads());
}

/* Returns 1 if memory ran out. */
int run(const Net *net, int backward, int threads, const size *starts, size rows, real *x, size x_member, size x_row,
        real *y, size y_member, size y_row, real *hidden, const uint64_t *seed, real *grad, real *x_grad,
        const char *active) {
    const size all_rows = starts ? rows : rows * net->members;
    Call call = {
        net, starts, active, rows, all_rows, {x, x_member, x_row}, {y, y_member, y_row}, hidden, seed, grad, x_grad,
        backward, 0,
    };
    if (threads > 1 && net->pool.parallel) {
        net->pool.parallel(work_in_pool, &call, threads, 0);
    } else {
        work(&call, 0, 1);
    }
    return call.failed;
}
