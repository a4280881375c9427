/* needs: patches */
/* The products of two rows of weights with one patch. */
KERNEL void two_sums(const int8_t *patch, const int8_t *first, const int8_t *second, int32_t depth, int32_t sums[2]) {
    int32_t a = 0, b = 0;
    const int8_t *const end = first + depth;
#if defined(USES_HELIUM)
    do {
        const int8x16_t x = vldrbq_s8(patch);
        a = vmladavaq_s8(a, x, vldrbq_s8(first));
        b = vmladavaq_s8(b, x, vldrbq_s8(second));
        patch += 16, second += 16;
    } while ((first += 16) < end);
#elif defined(USES_DSP)
    if (depth & 4) {
        const halves x = next_words(&patch);
        a = with_products(a, x, widened(load_word(first)));
        b = with_products(b, x, widened(load_word(second)));
        first += 4, second += 4;
    }
    while (first != end) {
        const halves x = next_words(&patch), y = next_words(&patch), u = next_words(&first);
        a = with_products(with_products(a, x, widened(u.even)), y, widened(u.odd));
        const halves v = next_words(&second);
        b = with_products(with_products(b, x, widened(v.even)), y, widened(v.odd));
    }
#else
    const scratch_half *x = (const scratch_half *)(const void *)patch;
    do {
        a += x[0] * first[0], b += x[0] * second[0];
        a += x[1] * first[1], b += x[1] * second[1];
        a += x[2] * first[2], b += x[2] * second[2];
        a += x[3] * first[3], b += x[3] * second[3];
        x += 4, second += 4;
    } while ((first += 4) != end);
#endif
    sums[0] = a, sums[1] = b;
}

#if defined(USES_DSP) && HAS_PACKED_WEIGHTS
/* `two_sums` straight from 4-bit weights, since each is used only once. */
KERNEL void two_sums_of_nibbles(const int8_t *patch, const int8_t *first, const int8_t *second, int32_t depth, int32_t sums[2]) {
    const int8_t *const end = first + depth / 2;
    int32_t a = 0, b = 0;
    for (; first != end; first += 4, second += 4) {
        const uint32_t u = load_word(first), v = load_word(second);
        halves x = next_words(&patch);
        a = with_products(a, x, widened(u << 4 & 0xF0F0F0F0u));
        b = with_products(b, x, widened(v << 4 & 0xF0F0F0F0u));
        x = next_words(&patch);
        a = with_products(a, x, widened(u & 0xF0F0F0F0u));
        b = with_products(b, x, widened(v & 0xF0F0F0F0u));
    }
    sums[0] = a, sums[1] = b;
}
#endif

/* A layer with one output pixel and one group, two channels at a time. */
KERNEL void dense_bytes(int8_t *arena, const byte_layer *layer) {
    const int32_t depth = layer->depth, room = (depth + 15) & ~15, outputs = layer->shape.out_channels;
    int8_t *const patch = arena + layer->scratch, *const spare = patch + 2 * room, *const output = arena + layer->output;
    const pixel at = first_pixel(&layer->shape);
    clear_patches(patch, 1, depth);
    spread(patch, 0, 1, gathered(arena + layer->input, layer, &at, layer->shape.channels, spare), depth);
    for (int32_t channel = 0; channel < outputs; channel += 2) {
        const int32_t other = channel + 1 < outputs ? channel + 1 : channel;
        int32_t sums[2];
#if defined(USES_DSP) && HAS_PACKED_WEIGHTS
        if (has_whole_nibble_rows(layer))
            two_sums_of_nibbles(patch, layer->weights + channel * (depth / 2), layer->weights + other * (depth / 2), depth, sums);
        else
#endif
            two_sums(patch, weight_row(layer, channel, depth, spare), weight_row(layer, other, depth, spare + room), depth, sums);
        const scaling s = scaling_of(layer, channel), t = scaling_of(layer, other);
        const int8_t y = requantized(sums[0], &s, layer->excess, layer->low, layer->high);
        output[other] = requantized(sums[1], &t, layer->excess, layer->low, layer->high);
        output[channel] = y;
    }
}
