/* needs: window dot shifted */
/* Any convolution or dense layer, with 64-bit sums. */
typedef struct {
    tensor x, y;
    window shape;
    packed_weights kernel;
    constants bias, multipliers, shifts;
} convolve_step;

KERNEL void convolve(int8_t *arena, const convolve_step *s) {
    const window *const w = &s->shape;
    const int32_t inputs = w->channels / w->groups, outputs = w->out_channels / w->groups;
    int32_t index = 0;
    for (pixel at = first_pixel(w); at.image < w->batch; next_pixel(w, &at)) {
        for (int32_t channel = 0, first = 0; channel < w->out_channels; channel++) {
            int64_t total = item(&s->bias, channel);
            for (int32_t down = 0; down < w->kernel_height; down++) {
                for (int32_t across = 0; across < w->kernel_width; across++, first += inputs) {
                    const int32_t start = under_tap(w, &at, down, across);
                    if (start >= 0) total += dot(arena, &s->x, start + channel / outputs * inputs, &s->kernel, channel, first, inputs);
                }
            }
            store(arena, &s->y, index++, shifted(total * item(&s->multipliers, channel), item(&s->shifts, channel), s->y.is_binary));
        }
    }
}
