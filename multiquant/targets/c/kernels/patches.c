/* needs: bytes */
/* The inputs under a window, in the form that the inner loops read fastest. */
#ifdef USES_HELIUM
/* Copy `count` bytes, at least one, with `gap` bytes from the start of one vector to the next. */
#define COPY_VECTORS(to, from, count, gap)                                                               \
    __asm__ volatile("dlstp.8 lr, %2\n1: vldrb.8 q0, [%1], #16\nvstrb.8 q0, [%0], #" #gap "\nletp lr, 1b" \
                     : "+&r"(to), "+&r"(from) : "r"(count) : "q0", "lr", "memory")
#endif

HELPER void copy_bytes(int8_t *to, const int8_t *from, int32_t count) {
#if defined(USES_HELIUM)
    COPY_VECTORS(to, from, count, 16);
#else
#if defined(USES_DSP)
    for (; count >= 4; count -= 4, from += 4, to += 4) store_word(to, load_word(from));
#endif
    while (count-- > 0) *to++ = *from++;
#endif
}

/* One group's inputs for a pixel as `depth` bytes: in `line`, unless the input has them so already. */
KERNEL const int8_t *gathered(const int8_t *input, const byte_layer *layer, const pixel *at, int32_t count, int8_t *line) {
    const window *w = &layer->shape;
    const int32_t taps = w->kernel_width, gap = w->dilation_across * w->channels;
    const int32_t whole_row = taps * count, last = at->left + (taps - 1) * w->dilation_across;
    const int is_one_run = gap == count && at->left >= 0 && last < w->width;
    int8_t *to = line;
    for (int32_t down = 0; down < w->kernel_height; down++) {
        const int32_t start = is_one_run ? under_tap(w, at, down, 0) : -1;
        if (start >= 0) {
            if (w->kernel_height == 1 && whole_row == layer->depth) return input + start;
            copy_bytes(to, input + start, whole_row);
            to += whole_row;
            continue;
        }
        for (int32_t across = 0; across < taps; across++, to += count) {
            const int32_t index = under_tap(w, at, down, across);
            if (index < 0) memset(to, layer->input_zero_point, (size_t)count);
            else copy_bytes(to, input + index, count);
        }
    }
    while (to < line + layer->depth) *to++ = 0;
    return line;
}

/* Helium multiplies whole vectors, so the end of each patch's last one has to be zeros. */
HELPER void clear_patches(int8_t *patches, int32_t slots, int32_t depth) {
#ifdef USES_HELIUM
    if (depth & 15) memset(patches + slots * (depth & ~15), 0, (size_t)(16 * slots));
#endif
    (void)patches, (void)slots, (void)depth;
}

/* Put a line into one of `slots` interleaved patches. */
HELPER void spread(int8_t *patches, int32_t slot, int32_t slots, const int8_t *line, int32_t depth) {
#if defined(USES_HELIUM)
    patches += 16 * slot;
    if (slots == 4) COPY_VECTORS(patches, line, depth, 64);
    else COPY_VECTORS(patches, line, depth, 16);
#elif defined(USES_DSP)
    for (patches += 8 * slot; depth > 0; depth -= 4, line += 4, patches += 8 * slots) {
        const halves h = widened(load_word(line));
        store_word(patches, h.even);
        store_word(patches + 4, h.odd);
    }
#else
    scratch_half *to = (scratch_half *)(void *)patches + slot;
    const uint8_t *from = (const uint8_t *)line, *const end = from + depth;
    for (; from < end; from += 4, to += 4 * slots) {
        to[0] = from[0] ^ 0x80;
        to[slots] = from[1] ^ 0x80;
        to[2 * slots] = from[2] ^ 0x80;
        to[3 * slots] = from[3] ^ 0x80;
    }
#endif
}
