#include "kernels/packed.h"

enum { NO_CODE = 16, SAMPLE_STRIDE = 3 };

static int64_t before_escapes(int64_t count) { return TABLE_BYTES + count / GROUP * BLOCK_BYTES; }

static codebook codebook_of(const uint8_t *tile, int64_t bytes, int64_t count) {
    int64_t first = before_escapes(count);
    return (codebook){tile, tile + first, (uint64_t)(bytes - first) / GROUP};
}

matrix packed_matrix(int rows, int cols, const uint8_t *tile, int64_t bytes) {
    return (matrix){.format = K3_PACKED,
                    .rows = rows,
                    .cols = cols,
                    .values = tile + TABLE_BYTES,
                    .stride = (size_t)cols / GROUP * BLOCK_BYTES,
                    .codes = codebook_of(tile, bytes, (int64_t)rows * cols)};
}

/* Commonest first, so that ESCAPE spells a run of the rarest. */
static void choose_table(const uint8_t *weights, int64_t count, uint8_t *table, uint8_t *code_of) {
    int64_t seen[256] = {0};
    for (int64_t i = 0; i < count; i += SAMPLE_STRIDE) seen[weights[2 * i + 1]]++;
    memset(code_of, NO_CODE, 256);
    for (int code = 0; code < TABLE_BYTES; code++) {
        int best = 0;
        for (int high = 1; high < 256; high++) best = seen[high] > seen[best] ? high : best;
        table[code] = (uint8_t)best;
        code_of[best] = (uint8_t)code;
        seen[best] = -1;
    }
}

/* False if the block needs an escape. */
static bool encode(const uint8_t *high, const uint8_t *code_of, uint8_t *block) {
    int all = 0;
    for (int i = 0; i < CODE_BYTES; i++) {
        int first = code_of[high[i]], second = code_of[high[CODE_BYTES + i]];
        block[i] = (uint8_t)(first | second << 4);
        all |= first | second;
    }
    return all < NO_CODE && memcmp(block, &(uint64_t){ESCAPE}, sizeof(uint64_t)) != 0;
}

int64_t k3_pack(const uint8_t *weights, int64_t count, uint8_t *packed) {
    const int64_t raw = 2 * count;
    int64_t bytes = before_escapes(count);
    if (bytes >= raw) return 0;
    uint8_t code_of[256], high[GROUP], *block = packed + TABLE_BYTES;
    choose_table(weights, count, packed, code_of);

    uint64_t escapes = 0;
    for (int64_t first = 0; first < count; first += GROUP, block += BLOCK_BYTES) {
#pragma GCC unroll 32
        for (int col = 0; col < GROUP; col++) {
            block[CODE_BYTES + slot_of(col)] = weights[2 * (first + col)];
            high[slot_of(col)] = weights[2 * (first + col) + 1];
        }
        if (encode(high, code_of, block)) continue;
        if (bytes + GROUP >= raw) return 0;
        memcpy(block, (uint64_t[]){ESCAPE, escapes++}, CODE_BYTES);
        memcpy(packed + bytes, high, GROUP);
        bytes += GROUP;
    }
    return bytes;
}

bool k3_unpack(const uint8_t *restrict packed, int64_t bytes, int64_t count,
               uint8_t *restrict weights) {
    if (bytes < before_escapes(count)) return false;
    const codebook codes = codebook_of(packed, bytes, count);
    const uint8_t *block = packed + TABLE_BYTES;
    for (int64_t first = 0; first < count; first += GROUP, block += BLOCK_BYTES) {
#pragma GCC unroll 32
        for (int col = 0; col < GROUP; col++)
            memcpy(weights + 2 * (first + col), &(uint16_t){packed_at(&codes, block, col)}, 2);
    }
    return true;
}
