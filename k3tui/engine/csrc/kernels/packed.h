/* K3_PACKED: BF16 in three quarters of the room, with nothing lost.
 *
 * A tile is a table of its 16 commonest high bytes, a block for each 32 weights, then escapes.
 * A block is 16 bytes of 4-bit codes into that table, then 32 low bytes. A block with some other
 * high byte has ESCAPE and an index in place of its codes, and that escape is its 32 high bytes.
 * So any block can be decoded alone, which lets a multiply start at any row and column. */
#ifndef K3_PACKED_H
#define K3_PACKED_H

#include "kernels/kernels.h"

#include <string.h>

enum { TABLE_BYTES = 16, CODE_BYTES = GROUP / 2, BLOCK_BYTES = CODE_BYTES + GROUP };

#define ESCAPE UINT64_MAX

/* Where a block keeps a column's bytes: so that interleaving low with high in a 256-bit vector,
 * then taking even and odd words, leaves the columns in order. Slots 0 to 15 have the low nibbles
 * of the codes. */
static inline int slot_of(int col) {
    return 16 * (col / 4 % 2) + 8 * (col / 16) + 2 * (col % 4) + col / 8 % 2;
}

/* A block's own high bytes, or NULL if it has codes. No index, however damaged, leaves the tile. */
static inline const uint8_t *escape_of(const codebook *codes, const uint8_t *block) {
    uint64_t mark, index;
    memcpy(&mark, block, sizeof mark);
    if (__builtin_expect(mark != ESCAPE, 1)) return NULL;
    memcpy(&index, block + sizeof mark, sizeof index);
    return index < codes->escape_count ? codes->escapes + index * GROUP : NULL;
}

/* The BF16 bits of one column of a block. */
static inline uint16_t packed_at(const codebook *codes, const uint8_t *block, int col) {
    const uint8_t *escape = escape_of(codes, block);
    int slot = slot_of(col), code = block[slot % CODE_BYTES] >> (slot / CODE_BYTES * 4) & 15;
    return (uint16_t)((escape ? escape[slot] : codes->table[code]) << 8 | block[CODE_BYTES + slot]);
}

/* The rows in a packed tile of `bytes`, which is at least its table and blocks. */
matrix packed_matrix(int rows, int cols, const uint8_t *tile, int64_t bytes);

#endif
