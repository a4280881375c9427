/* needs: pooling divided */
typedef struct {
    tensor x, y;
    window shape;
    int32_t counts_padding, multiplier, shift;
} average_pool_step;

KERNEL void average_pool(int8_t *arena, const average_pool_step *step) {
    const average_pool_step s = *step;
    const window *const w = &s.shape;
    int32_t index = 0;
    for (pixel at = first_pixel(w); at.image < w->batch; next_pixel(w, &at)) {
        const overlap o = overlap_of(w, &at);
        const int32_t count = s.counts_padding ? w->kernel_height * w->kernel_width : o.rows * o.columns;
        for (int32_t channel = 0; channel < w->channels; channel++) {
            int64_t total = 0;
            for (int32_t row = 0; row < o.rows; row++) {
                int32_t place = o.start + row * w->width * w->channels + channel;
                for (int32_t column = 0; column < o.columns; column++, place += w->channels) total += load(arena, &s.x, place);
            }
            store(arena, &s.y, index++, divided(total * s.multiplier, (uint64_t)count << s.shift, s.y.is_binary));
        }
    }
}
