/* The kernels that need no intrinsics. Each instruction set's file defines TARGET and includes
 * this one, and the compiler vectorises it. That cannot change a bit: every operation is rounded
 * as IEEE 754 says, contraction is off, and each order of summation is spelled out. */
#include "kernels/kernels.h"

#include <math.h>
#include <string.h>

/* ---- Our own exp, tanh, log1p and sine: the C library's differ from system to system ---- */

/* Writes e^x as power * (1 + the result), where power is a power of two. x is in [-87, 88]. */
INLINE float exp_parts(float x, float *power) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    float shifted = fmaf(x, 0x1.715476p0f, rounder), n = shifted - rounder;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    memcpy(power, &bits, sizeof bits);

    float r = fmaf(n, 0x1.05c61p-29f, fmaf(n, -0x1.62e43p-1f, x)); /* x - n ln 2, in two parts */
    float series = fmaf(r, 1.0f / 5040, 1.0f / 720);
    series = fmaf(r, series, 1.0f / 120);
    series = fmaf(r, series, 1.0f / 24);
    series = fmaf(r, series, 1.0f / 6);
    series = fmaf(r, series, 0.5f);
    return fmaf(r * r, series, r);
}

/* Keeps a NaN, so that damage always reaches the check at the end of a step. */
INLINE float clamp(float x, float low, float high) {
    x = low > x ? low : x;
    return high < x ? high : x;
}

INLINE float exp_of(float x) {
    float power, rest = exp_parts(clamp(x, -87, 88), &power);
    return fmaf(power, rest, power);
}

INLINE float sigmoid_of(float x) { return 1 / (1 + exp_of(-x)); }

/* From e^2x - 1, which keeps its precision near zero. */
INLINE float tanh_of(float x) {
    float power, rest = exp_parts(clamp(2 * x, -40, 40), &power);
    float grown = fmaf(power, rest, power - 1);
    return grown / (grown + 2);
}

/* 2 atanh(x / (2 + x)), for x in [0, 1]. */
INLINE float log1p_of(float x) {
    float s = x / (2 + x), square = s * s;
    float series = fmaf(square, 1.0f / 15, 1.0f / 13);
    series = fmaf(square, series, 1.0f / 11);
    series = fmaf(square, series, 1.0f / 9);
    series = fmaf(square, series, 1.0f / 7);
    series = fmaf(square, series, 1.0f / 5);
    series = fmaf(square, series, 1.0f / 3);
    return 2 * fmaf(s * square, series, s);
}

INLINE float softplus_of(float x) { return (x > 0 ? x : 0) + log1p_of(exp_of(-fabsf(x))); }

/* The sine of so many whole turns, from its series on the quarter turns either side of zero. */
INLINE double sine_of(double turns) {
    const double rounder = 0x1.8p52;
    double part = turns - ((turns + rounder) - rounder);
    part = part > 0.25 ? 0.5 - part : part < -0.25 ? -0.5 - part : part;
    double x = part * 0x1.921fb54442d18p2, series = 1;
#pragma GCC unroll 7
    for (int n = 14; n > 0; n -= 2) series = 1 - x * x * (1.0 / (n * (n + 1))) * series;
    return x * series;
}

/* ---- Vectors ---- */

static TARGET float dot(const float *a, const float *b, int n) {
    float lane[LANES] = {0};
    int i = 0;
    for (; i + LANES <= n; i += LANES)
#pragma GCC unroll 1 /* left whole, it becomes one vector instruction */
        for (int l = 0; l < LANES; l++) lane[l] = fmaf(a[i + l], b[i + l], lane[l]);
    for (; i < n; i++) lane[i % LANES] = fmaf(a[i], b[i], lane[i % LANES]);
    return lanes_total(lane);
}

static TARGET void add_scaled(float *restrict y, float factor, const float *restrict x, int n) {
    for (int i = 0; i < n; i++) y[i] = fmaf(factor, x[i], y[i]);
}

/* y += factor * max(0, x), where a NaN stays one. */
static TARGET void add_rectified(float *restrict y, float factor, const float *restrict x, int n) {
    for (int i = 0; i < n; i++) y[i] = fmaf(factor, x[i] < 0 ? 0 : x[i], y[i]);
}

static TARGET void rms(float *y, const float *x, const float *weight, float eps, int n) {
    float factor = 1 / sqrtf(dot(x, x, n) / (float)n + eps);
    for (int i = 0; i < n; i++) y[i] = weight[i] * (x[i] * factor);
}

static TARGET float max_of(const float *x, int n) {
    float lane[LANES], top = x[0];
    int i = 0;
    for (int l = 0; l < LANES; l++) lane[l] = top;
    for (; i + LANES <= n; i += LANES)
#pragma GCC unroll 1
        for (int l = 0; l < LANES; l++) lane[l] = x[i + l] > lane[l] ? x[i + l] : lane[l];
    for (; i < n; i++) top = x[i] > top ? x[i] : top;
    for (int l = 0; l < LANES; l++) top = lane[l] > top ? lane[l] : top;
    return top;
}

static TARGET float sum_of(const float *x, int n) {
    float lane[LANES] = {0};
    int i = 0;
    for (; i + LANES <= n; i += LANES)
#pragma GCC unroll 1
        for (int l = 0; l < LANES; l++) lane[l] += x[i + l];
    for (; i < n; i++) lane[i % LANES] += x[i];
    return lanes_total(lane);
}

/* x = softmax(factor * x), for a positive factor. */
static TARGET void softmax(float *x, float factor, int n) {
    const float top = max_of(x, n);
    for (int i = 0; i < n; i++) x[i] = exp_of((x[i] - top) * factor);
    const float total = sum_of(x, n);
    for (int i = 0; i < n; i++) x[i] /= total;
}

/* ---- Activations ---- */

static TARGET void sigmoid(float *x, int n) {
    for (int i = 0; i < n; i++) x[i] = sigmoid_of(x[i]);
}

static TARGET void gate(float *restrict x, const float *restrict by, int n) {
    for (int i = 0; i < n; i++) x[i] *= sigmoid_of(by[i]);
}

static TARGET void silu(float *restrict a, const float *restrict up, int n) {
    for (int i = 0; i < n; i++) a[i] = a[i] * sigmoid_of(a[i]) * up[i];
}

static TARGET void situ(float *restrict a, const float *restrict up, float beta, float linear_beta,
                        int n) {
    for (int i = 0; i < n; i++)
        a[i] = beta * tanh_of(a[i] / beta) * sigmoid_of(a[i]) *
               (linear_beta * tanh_of(up[i] / linear_beta));
}

static TARGET void clamped_swiglu(float *restrict a, const float *restrict up, float limit, int n) {
    for (int i = 0; i < n; i++) {
        const float g = clamp(a[i], -INFINITY, limit);
        a[i] = g * sigmoid_of(1.702f * g) * (clamp(up[i], -limit, limit) + 1);
    }
}

/* ---- Rotary positions ---- */

/* In double precision, since a float's angle would be off by 0.03 at a million positions. */
static TARGET void phases(float *restrict cosines, float *restrict sines, const double *rates,
                          double scale, int position, int n) {
    for (int i = 0; i < n; i++) {
        cosines[i] = (float)(scale * sine_of(position * rates[i] + 0.25));
        sines[i] = (float)(scale * sine_of(position * rates[i]));
    }
}

/* Turns each x[i] with x[i + pairs]. */
static TARGET void rotate(float *restrict x, const float *cosines, const float *sines, int pairs) {
    for (int i = 0; i < pairs; i++) {
        float a = x[i], b = x[i + pairs];
        x[i] = fmaf(a, cosines[i], -(b * sines[i]));
        x[i + pairs] = fmaf(b, cosines[i], a * sines[i]);
    }
}

/* ---- Recurrences ---- */

/* x = silu(a causal convolution). `past` is the last tap_count - 1 inputs, oldest first. */
static TARGET void convolve(float *restrict x, float *restrict past, const float *restrict taps,
                            int tap_count, int n) {
    enum { SPAN = 64 };
    const int last = tap_count - 1;
    for (int first = 0; first < n; first += SPAN) {
        int span = n - first < SPAN ? n - first : SPAN;
        float sum[SPAN] = {0};
        for (int tap = 0; tap <= last; tap++) {
            const float *input = tap < last ? past + tap * n + first : x + first;
            for (int i = 0; i < span; i++)
                sum[i] = fmaf(taps[tap * n + first + i], input[i], sum[i]);
            if (tap > 0) memcpy(past + (tap - 1) * n + first, input, (size_t)span * sizeof *x);
        }
        for (int i = 0; i < span; i++) x[first + i] = sum[i] * sigmoid_of(sum[i]);
    }
}

/* Both turn z into the share of the state that each channel keeps. */
static TARGET void bounded_decay(float *restrict z, const float *restrict bias, float log_rate,
                                 float bound, int n) {
    float rate = exp_of(log_rate);
    for (int i = 0; i < n; i++) z[i] = exp_of(bound * sigmoid_of(rate * (z[i] + bias[i])));
}

static TARGET void softplus_decay(float *restrict z, const float *restrict bias, float log_rate,
                                  int n) {
    float rate = exp_of(log_rate);
    for (int i = 0; i < n; i++) z[i] = exp_of(-rate * softplus_of(z[i] + bias[i]));
}

/* One position of the gated delta rule on state[key][value]. It uses up v. */
static TARGET void delta_rule(float *restrict state, const float *q, const float *k,
                              float *restrict v, const float *decay, float beta,
                              float *restrict out, int n) {
    memset(out, 0, (size_t)n * sizeof *out);
    for (int i = 0; i < n; i++) {
        float *row = state + i * n, kept = decay[i], key = k[i];
        for (int j = 0; j < n; j++) {
            row[j] *= kept;
            out[j] = fmaf(key, row[j], out[j]);
        }
    }
    for (int j = 0; j < n; j++) {
        v[j] -= out[j];
        out[j] = 0;
    }
    for (int i = 0; i < n; i++) {
        float *row = state + i * n, write = beta * k[i], query = q[i];
        for (int j = 0; j < n; j++) {
            row[j] = fmaf(write, v[j], row[j]);
            out[j] = fmaf(query, row[j], out[j]);
        }
    }
}

/* ---- Trials of the machine ---- */

/* Several streams at once, each prefetched, as a multiply reads its rows. */
static TARGET uint64_t read_memory(const uint64_t *words, size_t count) {
    enum { STREAMS = 4, LINE = 8, LEAD = 32 * LINE };
    const size_t length = count / STREAMS;
    uint64_t sum = 0;
    for (size_t i = 0; i < length; i += LINE) {
        for (size_t stream = 0; stream < STREAMS; stream++) {
            __builtin_prefetch(words + stream * length + i + LEAD);
            sum += words[stream * length + i];
        }
    }
    return sum;
}

#define LOOP_KERNELS                                                                               \
    .dot = dot, .add_scaled = add_scaled, .add_rectified = add_rectified, .rms = rms,              \
    .softmax = softmax, .sigmoid = sigmoid, .gate = gate, .silu = silu, .situ = situ,              \
    .clamped_swiglu = clamped_swiglu, .phases = phases, .rotate = rotate, .convolve = convolve,    \
    .bounded_decay = bounded_decay, .softplus_decay = softplus_decay, .delta_rule = delta_rule,    \
    .read_memory = read_memory
