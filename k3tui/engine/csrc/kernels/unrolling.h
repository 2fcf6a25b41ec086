/* How the vector kernels get a loop for each format. Each defines TARGET first. */
#include "kernels/floats.h"
#include "kernels/packed.h"

/* A loop that is written out in full, so that what it indexes can live in registers. */
#define UNROLL(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

/* Calls an inlined function with the format as a constant, so each format gets its own loop. */
#define BY_FORMAT(format, function, ...)                                                           \
    ((format) == K3_MXFP4    ? function(K3_MXFP4, __VA_ARGS__)                                     \
     : (format) == K3_FP8    ? function(K3_FP8, __VA_ARGS__)                                       \
     : (format) == K3_PACKED ? function(K3_PACKED, __VA_ARGS__)                                    \
                             : BY_PLAIN_FORMAT(format, function, __VA_ARGS__))

#define BY_PLAIN_FORMAT(format, function, ...)                                                     \
    ((format) == K3_BF16  ? function(K3_BF16, __VA_ARGS__)                                         \
     : (format) == K3_F32 ? function(K3_F32, __VA_ARGS__)                                          \
                          : function(K3_F16, __VA_ARGS__))

/* Where a row's weights are, from some column on. */
typedef struct {
    const uint8_t *values, *scales;
} cursor;

/* The others come in groups of 32 columns. */
INLINE bool is_plain(k3_format format) {
    return format == K3_BF16 || format == K3_F16 || format == K3_F32;
}

INLINE size_t bytes_of(k3_format format, size_t cols) {
    if (format == K3_PACKED) return cols / GROUP * BLOCK_BYTES;
    if (format == K3_FP8) return cols;
    return format == K3_MXFP4 ? cols / 2 : format == K3_F32 ? cols * 4 : cols * 2;
}
