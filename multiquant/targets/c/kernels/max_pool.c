/* needs: pooling */
typedef struct {
    tensor x, y;
    window shape;
} max_pool_step;

KERNEL void max_pool(int8_t *arena, const max_pool_step *step) {
    const max_pool_step s = *step;
    const window *const w = &s.shape;
    int32_t index = 0;
    for (pixel at = first_pixel(w); at.image < w->batch; next_pixel(w, &at)) {
        const overlap o = overlap_of(w, &at);
        for (int32_t channel = 0; channel < w->channels; channel++) {
            int32_t best = s.y.low - s.y.zero_point;
            for (int32_t row = 0; row < o.rows; row++) {
                int32_t place = o.start + row * w->width * w->channels + channel;
                for (int32_t column = 0; column < o.columns; column++, place += w->channels) {
                    const int32_t x = load(arena, &s.x, place);
                    best = x > best ? x : best;
                }
            }
            store(arena, &s.y, index++, best);
        }
    }
}
