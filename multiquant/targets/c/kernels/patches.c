/* needs: bytes */
/* The inputs under a window, in the form that the inner loops read fastest. */
HELPER void copy_bytes(int8_t *to, const int8_t *from, int32_t count) {
#if defined(USES_HELIUM)
    for (; count > 0; count -= 16, from += 16, to += 16) {
        const mve_pred16_t some = vctp8q((uint32_t)count);
        vstrbq_p_s8(to, vldrbq_z_s8(from, some), some);
    }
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

/* Put a line into one of `slots` interleaved patches. */
HELPER void spread(int8_t *patches, int32_t slot, int32_t slots, const int8_t *line, int32_t depth) {
#if defined(USES_HELIUM)
    for (patches += 16 * slot; depth > 0; depth -= 16, line += 16, patches += 16 * slots)
        vstrbq_s8(patches, vldrbq_z_s8(line, vctp8q((uint32_t)depth)));
#elif defined(USES_DSP)
    for (patches += 8 * slot; depth > 0; depth -= 4, line += 4, patches += 8 * slots) {
        const halves h = widened(load_word(line));
        store_word(patches, h.even);
        store_word(patches + 4, h.odd);
    }
#else
    uint16_t *to = (uint16_t *)(void *)patches + slot;
    const uint8_t *from = (const uint8_t *)line, *const end = from + depth;
    for (; from < end; from += 4, to += 4 * slots) {
        to[0] = from[0] ^ 0x80;
        to[slots] = from[1] ^ 0x80;
        to[2 * slots] = from[2] ^ 0x80;
        to[3 * slots] = from[3] ^ 0x80;
    }
#endif
}
