/* Adam and AdamW on the rows of a buffer, each row with its own options and step count. An idle row is not touched. */
#include <math.h>
#include <stddef.h>

#include "vectors.h"

enum { OPTIONS = 5 };   /* lr, beta1, beta2, eps, weight_decay */

typedef struct {
    real *weights, *first, *second;
    const double *options;   /* rows x OPTIONS */
    float *steps;            /* `columns` equal counts for each row, one for each parameter in it */
    size rows, width, stride, columns, steps_stride, decoupled, maximize;
    Pool pool;
    const real *grads;
    const uint8_t *active;   /* NULL for all rows */
} AdamCall;

typedef struct {
    vector sign, shrink, decay, first_rate, beta2, second_rate, step_size, correction, eps;
} Factors;

static Factors factors_for(const AdamCall *call, const double *options, double step) {
    const double lr = options[0], beta1 = options[1], beta2 = options[2], decay = options[4];
    return (Factors){
        V(set1)(call->maximize ? -1 : 1),
        V(set1)(call->decoupled ? 1 - lr * decay : 1),
        V(set1)(call->decoupled ? 0 : decay),
        V(set1)(1 - beta1),
        V(set1)(beta2),
        V(set1)(1 - beta2),
        V(set1)(lr / (1 - pow(beta1, step))),
        V(set1)(1 / sqrt(1 - pow(beta2, step))),
        V(set1)(options[3]),
    };
}

INLINE void update(const AdamCall *call, const Factors *f, size at, size count, const int masked, const int decays) {
    const Mask mask = first_lanes(count);
    const vector weight = load(call->weights + at, masked, mask) * f->shrink;
    vector grad = load(call->grads + at, masked, mask) * f->sign;
    if (decays) grad = V(fmadd)(f->decay, weight, grad);
    vector first = load(call->first + at, masked, mask);
    first = V(fmadd)(f->first_rate, grad - first, first);
    const vector second = V(fmadd)(f->second_rate * grad, grad, f->beta2 * load(call->second + at, masked, mask));
    const vector denominator = V(fmadd)(V(sqrt)(second), f->correction, f->eps);
    store(call->first + at, first, count);
    store(call->second + at, second, count);
    store(call->weights + at, weight - f->step_size * first / denominator, count);
}

/* Threads divide the rows, or if there are few the columns, so that idle rows leave no thread without work. */
static void work(const AdamCall *given, size thread, size threads) {
    const AdamCall own = *given, *call = &own;
    const int by_row = call->rows >= 4 * threads;
    const size share = by_row ? call->width : (call->width / threads / LANES + 1) * LANES;
    const size start = by_row ? 0 : MIN(thread * share, call->width), end = MIN(start + share, call->width);
    const double *known = NULL;
    float known_step = 0;
    Factors f;
    const size first_row = by_row ? call->rows * thread / threads : 0;
    const size end_row = by_row ? call->rows * (thread + 1) / threads : call->rows;
    for (size row = first_row; row < end_row; row++) {
        if (call->active && !call->active[row]) continue;
        const double *options = call->options + row * OPTIONS;
        const float step = call->steps[row * call->steps_stride];
        int same = known && step == known_step;
        for (int n = 0; same && n < OPTIONS; n++) same = known[n] == options[n];
        if (!same) f = factors_for(call, known = options, known_step = step);
        const int decays = !call->decoupled && options[4] != 0;
        size at = row * call->stride + start;
        for (const size stop = row * call->stride + end; at < stop; at += LANES) {
            if (stop - at >= LANES) update(call, &f, at, LANES, 0, decays);
            else update(call, &f, at, stop - at, 1, decays);
        }
    }
}

static void work_in_pool(void *data) {
    const AdamCall *call = data;
    work(call, call->pool.thread(), call->pool.threads());
}

void adam(AdamCall *call, int threads, const real *grads, const uint8_t *active) {
    call->grads = grads, call->active = active;
    for (size row = 0; row < call->rows; row++) {
        if (active && !active[row]) continue;
        for (size column = 0; column < call->columns; column++) call->steps[row * call->steps_stride + column] += 1;
    }
    if (threads > 1 && call->pool.parallel) {
        call->pool.parallel(work_in_pool, call, threads, 0);
    } else {
        work(call, 0, 1);
    }
}
