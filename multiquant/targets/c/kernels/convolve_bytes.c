/* needs: patches blocks */
/* The products of one row of weights with four patches. */
HELPER void four_sums(const int8_t *patches, const int8_t *weights, int32_t depth, int32_t sums[4]) {
    int32_t a = 0, b = 0, c = 0, d = 0;
#if defined(USES_HELIUM)
    __asm__("dls lr, %[vectors]\n"
            "1: vldrb.8 q0, [%[weights]], #16\n"
            "vldrb.8 q1, [%[patches]], #16\n vmladava.s8 %[a], q0, q1\n"
            "vldrb.8 q1, [%[patches]], #16\n vmladava.s8 %[b], q0, q1\n"
            "vldrb.8 q1, [%[patches]], #16\n vmladava.s8 %[c], q0, q1\n"
            "vldrb.8 q1, [%[patches]], #16\n vmladava.s8 %[d], q0, q1\n"
            "le lr, 1b"
            : [a] "+&Te"(a), [b] "+&Te"(b), [c] "+&Te"(c), [d] "+&Te"(d), [weights] "+&r"(weights), [patches] "+&r"(patches)
            : [vectors] "r"((depth + 15) >> 4)
            : "q0", "q1", "lr", "memory");
#elif defined(USES_DSP)
    const int8_t *const end = weights + depth;
    do {
        const halves w = widened(load_word(weights));
        a = with_products(a, w, next_words(&patches));
        b = with_products(b, w, next_words(&patches));
        c = with_products(c, w, next_words(&patches));
        d = with_products(d, w, next_words(&patches));
    } while ((weights += 4) != end);
#else
    const int8_t *const end = weights + depth;
    const scratch_half *x = (const scratch_half *)(const void *)patches;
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

#if defined(USES_DSP) && HAS_PACKED_WEIGHTS
/* `four_sums` straight from 4-bit weights. */
HELPER void four_sums_of_nibbles(const int8_t *patches, const int8_t *weights, int32_t depth, int32_t sums[4]) {
    int32_t a = 0, b = 0, c = 0, d = 0;
    const int8_t *const end = weights + (depth >> 1);
    do {
        const uint32_t word = load_word(weights);
        halves w = widened(word << 4 & 0xF0F0F0F0u);
        a = with_products(a, w, next_words(&patches));
        b = with_products(b, w, next_words(&patches));
        c = with_products(c, w, next_words(&patches));
        d = with_products(d, w, next_words(&patches));
        w = widened(word & 0xF0F0F0F0u);
        a = with_products(a, w, next_words(&patches));
        b = with_products(b, w, next_words(&patches));
        c = with_products(c, w, next_words(&patches));
        d = with_products(d, w, next_words(&patches));
    } while ((weights += 4) != end);
    sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
}
#endif

/* Some channels of four pixels. */
KERNEL void four_pixels(const byte_layer *layer, int32_t channel, int32_t end, int8_t *patches, int8_t *output, const int32_t places[4]) {
    const byte_layer own = *layer; /* a copy, which no store can change */
    int8_t *const spare = patches + 9 * ((own.depth + 15) & ~15);
    int32_t sums[4];
#if defined(USES_DSP) && HAS_PACKED_WEIGHTS
    for (; has_whole_nibble_rows(&own) && channel < end; channel++) {
        four_sums_of_nibbles(patches, own.weights + channel * (own.depth >> 1), own.depth, sums);
        store_channel(&own, channel, sums, output, places);
    }
#endif
#ifdef USES_HELIUM
    for (; channel < end; channel += 4) {
        const int32_t count = end - channel < 4 ? end - channel : 4;
        int32_t block[16];
        for (int32_t lane = 0; lane < count; lane++) {
            four_sums(patches, HAS_PACKED_WEIGHTS ? weight_row(layer, channel + lane, own.depth, spare) : own.weights + (channel + lane) * own.depth, own.depth, sums);
            block[lane] = sums[0], block[4 + lane] = sums[1], block[8 + lane] = sums[2], block[12 + lane] = sums[3];
        }
        const int32x4_t vectors[4] = {vldrwq_s32(block), vldrwq_s32(block + 4), vldrwq_s32(block + 8), vldrwq_s32(block + 12)};
        if (count == 4) store_channels(&own, channel, 4, vectors, output, places);
        else store_channels(&own, channel, count, vectors, output, places);
    }
#else
    for (; channel < end; channel++) {
        four_sums(patches, HAS_PACKED_WEIGHTS ? weight_row(layer, channel, own.depth, spare) : own.weights + channel * own.depth, own.depth, sums);
        store_channel(&own, channel, sums, output, places);
    }
#endif
}

/* The scratch memory has four patches, a line of inputs, and a row of weights. */
KERNEL void convolve_bytes(int8_t *arena, const byte_layer *layer) {
    const window *w = &layer->shape;
    const int32_t inputs = w->channels / w->groups, outputs = w->out_channels / w->groups, depth = layer->depth;
    int8_t *const patches = arena + layer->scratch, *const line = patches + 8 * ((depth + 15) & ~15);
    int8_t *output = arena + layer->output;
    pixel first = first_pixel(w), at = first;
    clear_patches(patches, 4, depth);
    for (int32_t left = w->batch * w->out_height * w->out_width; left > 0; left -= 4, first = at) {
        for (int32_t group = 0; group < w->groups; group++) {
            const int8_t *const input = arena + layer->input + group * inputs, *codes = line;
            int32_t places[4];
            at = first;
            for (int32_t slot = 0; slot < 4; slot++) {
                if (slot < left) {
                    codes = gathered(input, layer, &at, inputs, line);
                    next_pixel(w, &at);
                }
                places[slot] = (slot < left ? slot : left - 1) * w->out_channels;
                spread(patches, slot, 4, codes, depth);
            }
            four_pixels(layer, group * outputs, (group + 1) * outputs, patches, output, places);
        }
        if (left > 4) output += 4 * w->out_channels;
    }
}
