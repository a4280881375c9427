/* needs: patches */
/* The products of one row of weights with four patches. */
HELPER void four_sums(const int8_t *patches, const int8_t *weights, int32_t depth, int32_t sums[4]) {
    int32_t a = 0, b = 0, c = 0, d = 0;
    const int8_t *const end = weights + depth;
#if defined(USES_HELIUM)
    do {
        const int8x16_t w = vldrbq_s8(weights);
        a = vmladavaq_s8(a, w, vldrbq_s8(patches));
        b = vmladavaq_s8(b, w, vldrbq_s8(patches + 16));
        c = vmladavaq_s8(c, w, vldrbq_s8(patches + 32));
        d = vmladavaq_s8(d, w, vldrbq_s8(patches + 48));
        patches += 64;
    } while ((weights += 16) < end);
#elif defined(USES_DSP)
    do {
        const halves w = widened(load_word(weights));
        a = with_products(a, w, next_words(&patches));
        b = with_products(b, w, next_words(&patches));
        c = with_products(c, w, next_words(&patches));
        d = with_products(d, w, next_words(&patches));
    } while ((weights += 4) != end);
#else
    const uint16_t *x = (const uint16_t *)(const void *)patches;
    do {
        int32_t w = weights[0];
        a += w * x[0], b += w * x[1], c += w * x[2], d += w * x[3];
        w = weights[1];
        a += w * x[4], b += w * x[5], c += w * x[6], d += w * x[7];
        x += 8;
    } while ((weights += 2) != end);
#endif
    sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
}

/* Some channels of four pixels, which lie at `places` from `output`. */
KERNEL void four_pixels(const byte_layer *layer, int32_t channel, int32_t end, int8_t *patches, int8_t *output, const uint32_t places[4]) {
    const byte_layer own = *layer; /* a copy, which no store can change */
    int8_t *const spare = patches + 9 * ((own.depth + 15) & ~15);
    for (; channel < end; channel++) {
        int32_t sums[4];
        four_sums(patches, HAS_PACKED_WEIGHTS ? weight_row(layer, channel, own.depth, spare) : own.weights + channel * own.depth, own.depth, sums);
#ifdef USES_HELIUM
        const int32_t index = channel * own.scale_step;
        int32x4_t total = vsetq_lane_s32(sums[3], vsetq_lane_s32(sums[2], vsetq_lane_s32(sums[1], vdupq_n_s32(sums[0]), 1), 2), 3);
        total = vaddq_n_s32(HAS_PACKED_WEIGHTS ? vshlq_r_s32(total, -own.excess) : total, own.bias[channel]);
        total = requantized_four(total, vdupq_n_s32(own.multipliers[index]), vdupq_n_s32(own.shifts[index]), &own);
        vstrbq_scatter_offset_s32(output + channel, vldrwq_u32(places), total);
#else
        const scaling s = scaling_of(&own, channel);
        int8_t *const to = output + channel;
        to[0] = requantized(sums[0], &s, own.excess, own.low, own.high);
        to[places[1]] = requantized(sums[1], &s, own.excess, own.low, own.high);
        to[places[2]] = requantized(sums[2], &s, own.excess, own.low, own.high);
        to[places[3]] = requantized(sums[3], &s, own.excess, own.low, own.high);
#endif
    }
}

/* Four pixels at a time. If fewer are left, the last one is repeated. */
KERNEL void convolve_bytes(int8_t *arena, const byte_layer *layer) {
    const window *w = &layer->shape;
    const int32_t inputs = w->channels / w->groups, outputs = w->out_channels / w->groups, depth = layer->depth;
    int8_t *const patches = arena + layer->scratch, *const line = patches + 8 * ((depth + 15) & ~15);
    int8_t *output = arena + layer->output;
    pixel first = first_pixel(w), at = first;
    for (int32_t left = w->batch * w->out_height * w->out_width; left > 0; left -= 4, first = at) {
        for (int32_t group = 0; group < w->groups; group++) {
            const int8_t *const input = arena + layer->input + group * inputs, *codes = line;
            uint32_t places[4];
            at = first;
            for (int32_t slot = 0; slot < 4; slot++) {
                if (slot < left) {
                    codes = gathered(input, layer, &at, inputs, line);
                    next_pixel(w, &at);
                }
                places[slot] = (uint32_t)((slot < left ? slot : left - 1) * w->out_channels);
                spread(patches, slot, 4, codes, depth);
            }
            four_pixels(layer, group * outputs, (group + 1) * outputs, patches, output, places);
        }
        if (left > 4) output += 4 * w->out_channels;
    }
}
