/* Signed numbers of 1, 2, 4 or 8 bytes. `step` is 0 if one stands for all. */
typedef struct {
    const void *items;
    int32_t bytes, step;
} constants;

KERNEL int64_t item(const constants *c, int32_t index) {
    index *= c->step;
    if (c->bytes == 1) return ((const int8_t *)c->items)[index];
    if (c->bytes == 2) return ((const int16_t *)c->items)[index];
    return c->bytes == 4 ? ((const int32_t *)c->items)[index] : ((const int64_t *)c->items)[index];
}
