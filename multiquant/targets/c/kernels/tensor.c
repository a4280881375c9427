/* Codes of 1, 2 or 4 bytes at a place in the arena, from `low` to `high`. Binary ones are only -1 and 1. */
typedef struct {
    int32_t at, bytes, zero_point, low, high, is_binary;
} tensor;

/* A code less its zero point. */
HELPER int32_t load(const int8_t *arena, const tensor *x, int32_t index) {
    int16_t half;
    int32_t word;
    if (x->bytes == 1) return arena[x->at + index] - x->zero_point;
    if (x->bytes == 2) return memcpy(&half, arena + x->at + 2 * index, 2), half - x->zero_point;
    return memcpy(&word, arena + x->at + 4 * index, 4), word;
}

HELPER void store(int8_t *arena, const tensor *y, int32_t index, int64_t centred) {
    const int64_t sum = centred + y->zero_point;
    const int32_t code = sum < y->low ? y->low : sum > y->high ? y->high : (int32_t)sum;
    const int16_t half = (int16_t)code;
    if (y->bytes == 1) arena[y->at + index] = (int8_t)code;
    else if (y->bytes == 2) memcpy(arena + y->at + 2 * index, &half, 2);
    else memcpy(arena + y->at + 4 * index, &code, 4);
}
