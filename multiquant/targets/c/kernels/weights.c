/* needs: constants */
/* Weights of any width, packed in fours: each byte of a word has a stream of its own, which goes on in the next word. */
/* A stored number u stands for the code lowest + u * spacing. */
typedef struct {
    const int8_t *packed;
    int32_t bits, lowest, spacing;
    constants zero_points;
} packed_weights;

HELPER int32_t weight_code(const packed_weights *w, int32_t index) {
    const uint32_t place = (uint32_t)(index >> 2) * (uint32_t)w->bits;
    const uint8_t *const from = (const uint8_t *)w->packed + (place >> 3) * 4 + (index & 3);
    const uint32_t stream = from[0] | (uint32_t)from[4] << 8 | (uint32_t)from[8] << 16;
    return w->lowest + (int32_t)(stream >> (place & 7) & ((1u << w->bits) - 1)) * w->spacing;
}
