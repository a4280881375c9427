/* needs: tensor weights */
/* The products of `count` codes from `start` with as many weights of one output from `first`. */
KERNEL int64_t dot(const int8_t *arena, const tensor *x, int32_t start, const packed_weights *w, int32_t output, int32_t first, int32_t count) {
    const int32_t zero_point = (int32_t)item(&w->zero_points, output);
    int64_t total = 0;
    for (int32_t index = 0; index < count; index++)
        total += (int64_t)load(arena, x, start + index) * (weight_code(w, first + index) - zero_point);
    return total;
}
