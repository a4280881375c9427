/* needs: bytes */
/* One pixel, four channels at a time. A row of weights has four channels for each tap, which lies at `taps` in the arena. */
KERNEL void depthwise_pixel(int8_t *arena, const byte_layer *layer, const int32_t *taps, int8_t *output) {
    const int32_t depth = layer->depth, channels = layer->shape.channels;
    int8_t *const spare = arena + layer->scratch + depth;
    for (int32_t channel = 0; channel < channels; channel += 4) {
        const int8_t *weights = weight_row(layer, channel >> 2, depth, spare), *const end = weights + depth;
        const int8_t *const input = arena + channel;
        const int32_t *tap = taps;
#ifdef USES_HELIUM
        int32x4_t total = vdupq_n_s32(0);
        do {
            total = vaddq_s32(total, vmulq_s32(vldrbq_s32(input + *tap++), vldrbq_s32(weights)));
        } while ((weights += 4) != end);
        total = vaddq_s32(HAS_PACKED_WEIGHTS ? vshlq_r_s32(total, -layer->excess) : total, vldrwq_s32(layer->bias + channel));
        const int32x4_t multiplier = layer->scale_step ? vldrwq_s32(layer->multipliers + channel) : vdupq_n_s32(layer->multipliers[0]);
        const int32x4_t shift = layer->scale_step ? vldrbq_s32(layer->shifts + channel) : vdupq_n_s32(layer->shifts[0]);
        vstrbq_s32(output + channel, requantized_four(total, multiplier, shift, layer));
#else
        int32_t a = 0, b = 0, c = 0, d = 0;
        do {
            const int8_t *const x = input + *tap++;
            a += x[0] * weights[0], b += x[1] * weights[1], c += x[2] * weights[2], d += x[3] * weights[3];
        } while ((weights += 4) != end);
        const int32_t excess = layer->excess, low = layer->low, high = layer->high;
        scaling s = scaling_of(layer, channel);
        a = requantized(a, &s, excess, low, high);
        s = scaling_of(layer, channel + 1);
        b = requantized(b, &s, excess, low, high);
        s = scaling_of(layer, channel + 2);
        c = requantized(c, &s, excess, low, high);
        s = scaling_of(layer, channel + 3);
        output[channel + 3] = requantized(d, &s, excess, low, high);
        output[channel] = (int8_t)a, output[channel + 1] = (int8_t)b, output[channel + 2] = (int8_t)c;
#endif
    }
}

/* The scratch memory has the taps' places, a row of weights, and a pixel of zero points for the padding. */
KERNEL void depthwise_bytes(int8_t *arena, const byte_layer *layer) {
    const window shape = layer->shape, *const w = &shape;
    const int32_t input = layer->input, padding = layer->scratch + 2 * layer->depth;
    int32_t *const taps = (int32_t *)(void *)(arena + layer->scratch);
    int8_t *output = arena + layer->output;
    memset(arena + padding, layer->input_zero_point, (size_t)w->channels);
    for (pixel at = first_pixel(w); at.image < w->batch; next_pixel(w, &at), output += w->channels) {
        int32_t *tap = taps;
        for (int32_t down = 0; down < w->kernel_height; down++) {
            for (int32_t across = 0; across < w->kernel_width; across++) {
                const int32_t index = under_tap(w, &at, down, across);
                *tap++ = index < 0 ? padding : input + index;
            }
        }
        depthwise_pixel(arena, layer, taps, output);
    }
}
