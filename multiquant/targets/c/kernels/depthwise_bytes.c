/* needs: blocks */
#ifdef USES_HELIUM
#define ADD_PRODUCTS(sum, place) \
    "add %[" #place "], %[input]\nvldrb.s32 q1, [%[" #place "]]\nvmul.i32 q1, q1, q0\nvadd.i32 %q[" #sum "], %q[" #sum "], q1\n"
#endif

/* Four pixels, four channels at a time. A row of weights has four channels for each tap. `taps` has, for each tap, */
/* the four pixels' places in the arena. */
KERNEL void depthwise_pixels(int8_t *arena, const byte_layer *layer, const scratch_word *taps, int8_t *output, const int32_t places[4]) {
    const byte_layer own = *layer; /* a copy, which no store can change */
    int8_t *const spare = arena + own.scratch + 4 * own.depth;
    for (int32_t channel = 0; channel < own.shape.channels; channel += 4) {
        const int8_t *const row = HAS_PACKED_WEIGHTS ? weight_row(layer, channel >> 2, own.depth, spare) : own.weights + (channel >> 2) * own.depth;
        const int8_t *const input = arena + channel;
#ifdef USES_HELIUM
        const int32x4_t zero = vdupq_n_s32(0);
        int32x4_t sums[4] = {zero, zero, zero, zero};
        const int8_t *weights = row;
        const scratch_word *tap = taps;
        int32_t first, second;
        __asm__("dls lr, %[count]\n"
                "1: vldrb.s32 q0, [%[weights]], #4\n"
                "ldrd %[first], %[second], [%[tap]], #8\n" ADD_PRODUCTS(a, first) ADD_PRODUCTS(b, second)
                "ldrd %[first], %[second], [%[tap]], #8\n" ADD_PRODUCTS(c, first) ADD_PRODUCTS(d, second)
                "le lr, 1b"
                : [a] "+&w"(sums[0]), [b] "+&w"(sums[1]), [c] "+&w"(sums[2]), [d] "+&w"(sums[3]),
                  [weights] "+&l"(weights), [tap] "+&r"(tap), [first] "=&l"(first), [second] "=&l"(second)
                : [input] "r"(input), [count] "r"(own.depth >> 2)
                : "q0", "q1", "lr", "memory");
        store_channels(&own, channel, 4, sums, output, places);
#else
        int32_t sums[4][4];
        for (int32_t slot = 0; slot < 4; slot++) {
            const int8_t *weights = row, *const end = row + own.depth;
            const scratch_word *tap = taps + slot;
            int32_t a = 0, b = 0, c = 0, d = 0;
            for (;; tap += 4) {
                const int8_t *const x = input + *tap;
                a += x[0] * weights[0], b += x[1] * weights[1], c += x[2] * weights[2], d += x[3] * weights[3];
                if ((weights += 4) == end) break;
            }
            sums[0][slot] = a, sums[1][slot] = b, sums[2][slot] = c, sums[3][slot] = d;
        }
        for (int32_t lane = 0; lane < 4; lane++) store_channel(&own, channel + lane, sums[lane], output, places);
#endif
    }
}

/* Every fourth item of `tap` gets the place of a tap's input, or `padding`. */
KERNEL void find_taps(const window *w, const pixel *at, int32_t input, int32_t padding, scratch_word *tap) {
    const int32_t rows = w->kernel_height, columns = w->kernel_width, gap = w->dilation_across * w->channels;
    const int32_t line = w->dilation_down * w->width * w->channels, corner = under_tap(w, at, 0, 0);
    if (corner >= 0 && under_tap(w, at, rows - 1, columns - 1) >= 0) {
        const scratch_word *const end = tap + 4 * rows * columns;
        for (int32_t start = input + corner; tap != end; start += line) {
            const scratch_word *const stop = tap + 4 * columns;
            for (int32_t place = start; tap != stop; tap += 4, place += gap) *tap = place;
        }
        return;
    }
    for (int32_t down = 0; down < rows; down++) {
        for (int32_t across = 0; across < columns; across++, tap += 4) {
            const int32_t index = under_tap(w, at, down, across);
            *tap = index < 0 ? padding : input + index;
        }
    }
}

/* The scratch memory has the taps' places, a row of weights, and a pixel of zero points for the padding. */
KERNEL void depthwise_bytes(int8_t *arena, const byte_layer *layer) {
    const window *const w = &layer->shape;
    const int32_t padding = layer->scratch + 5 * layer->depth;
    scratch_word *const taps = (scratch_word *)(void *)(arena + layer->scratch);
    int8_t *output = arena + layer->output;
    pixel at = first_pixel(w);
    memset(arena + padding, layer->input_zero_point, (size_t)w->channels);
    for (int32_t left = w->batch * w->out_height * w->out_width; left > 0; left -= 4) {
        int32_t places[4];
        for (int32_t slot = 0; slot < 4; slot++) {
            find_taps(w, &at, layer->input, padding, taps + slot);
            if (slot + 1 < left) next_pixel(w, &at);
            places[slot] = (slot < left ? slot : left - 1) * w->channels;
        }
        depthwise_pixels(arena, layer, taps, output, places);
        if (left > 4) output += 4 * w->channels;
    }
}
