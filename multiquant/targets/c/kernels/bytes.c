/* needs: window */
/* Layers whose codes have up to 8 bits, with int32 sums. Define MULTIQUANT_PORTABLE to do without Arm's extensions. */
#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARMEL__) && !defined(MULTIQUANT_PORTABLE)
#if defined(__ARM_FEATURE_MVE)
#define USES_HELIUM
#include <arm_mve.h>
#elif defined(__ARM_FEATURE_DSP)
#define USES_DSP
#endif
#endif

/* Scratch memory is part of an arena that may be declared as bytes. */
typedef uint16_t MAY_ALIAS scratch_half;
typedef int32_t MAY_ALIAS scratch_word;

/* The portable kernels add 128 to each input, since small cores load unsigned numbers faster. */
#if defined(USES_HELIUM) || defined(USES_DSP)
#define BIAS(bias, sum_of_weights) (bias)
#else
#define BIAS(bias, sum_of_weights) ((bias) - 128 * (sum_of_weights))
#endif

/* `weights` has a row of `depth` for each output. A weight of fewer than 8 bits is read as the upper bits of a byte, */
/* with `odd_bit` below them, so sums are too large by `excess` bits. `scale_step` is 0 if the outputs share a scale. */
typedef struct {
    window shape;
    int32_t input, output, scratch;
    const int8_t *weights;
    const int32_t *bias, *multipliers;
    const int8_t *shifts;
    int32_t scale_step, depth, bits, odd_bit, excess;
    int32_t input_zero_point, output_zero_point, low, high;
} byte_layer;

/* code = ((sum + bias) * 2^left * multiplier / 2^32 + offset) / 2^right. The offset has the zero point, and a half. */
typedef struct {
    int32_t bias, multiplier, left, right, offset;
} scaling;

HELPER scaling scaling_of(const byte_layer *layer, int32_t channel) {
    const int32_t index = channel * layer->scale_step, shift = layer->shifts[index];
    scaling s;
    s.bias = layer->bias[channel];
    s.multiplier = layer->multipliers[index];
    s.left = HAS_LEFT_SHIFTS && shift < 0 ? -shift : 0;
    s.right = HAS_LEFT_SHIFTS && shift < 0 ? 1 : shift;
    s.offset = (2 * layer->output_zero_point + 1) * (1 << (s.right - 1));
    return s;
}

HELPER int32_t upper_product(int32_t a, int32_t multiplier) {
#if defined(__thumb__) && !defined(__thumb2__)
    /* A Cortex-M0 has no wide multiplication. The multiplier is not negative. */
    const int32_t a_high = a >> 16, b_high = multiplier >> 16;
    const uint32_t a_low = (uint32_t)a & 0xFFFF, b_low = (uint32_t)multiplier & 0xFFFF;
    const int32_t middle = a_high * (int32_t)b_low + (int32_t)(a_low * b_low >> 16);
    return a_high * b_high + (middle >> 16) + (int32_t)((a_low * (uint32_t)b_high + ((uint32_t)middle & 0xFFFF)) >> 16);
#else
    return (int32_t)((int64_t)a * multiplier >> 32);
#endif
}

HELPER int8_t requantized(int32_t sum, const scaling *s, int32_t excess, int32_t low, int32_t high) {
    const int32_t total = (int32_t)((uint32_t)((HAS_PACKED_WEIGHTS ? sum >> excess : sum) + s->bias) << s->left);
    int32_t upper = upper_product(total, s->multiplier);
    /* Few multipliers can give an exact half. One that does goes down if the number below it is even. */
    if (HAS_TIES && (uint32_t)total * (uint32_t)s->multiplier == 0) upper -= ~(upper >> s->right) & 1;
    return (int8_t)clamped((upper + s->offset) >> s->right, low, high);
}

HELPER uint32_t load_word(const int8_t *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return word;
}

HELPER void store_word(int8_t *to, uint32_t word) {
    memcpy(to, &word, 4);
}

#ifdef USES_DSP
/* Four bytes, as two words of two 16-bit numbers: the first and third, and the second and fourth. */
typedef struct {
    uint32_t even, odd;
} halves;

HELPER halves widened(uint32_t word) {
    halves h;
    __asm__("sxtb16 %0, %1" : "=r"(h.even) : "r"(word));
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(h.odd) : "r"(word));
    return h;
}

/* Load two aligned words, and move the pointer on. */
HELPER halves next_words(const int8_t **from) {
    halves h;
    __asm__("ldrd %0, %1, [%2], #8" : "=r"(h.even), "=r"(h.odd), "+r"(*from) : : "memory");
    return h;
}

HELPER int32_t with_products(int32_t sum, halves a, halves b) {
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a.even), "r"(b.even));
    __asm__("smlad %0, %1, %2, %0" : "+r"(sum) : "r"(a.odd), "r"(b.odd));
    return sum;
}
#endif

#if HAS_PACKED_WEIGHTS
/* Weights are packed in fours. Each byte of a word has a stream of its own, which goes on in the next word. */
KERNEL void unpack(const byte_layer *layer, int32_t first, int32_t count, int8_t *to) {
    const uint32_t lanes = 0x01010101u, bits = (uint32_t)layer->bits, odd = lanes * (uint32_t)layer->odd_bit;
    const uint32_t top = lanes * (0xFF00u >> bits & 0xFF);
    const int8_t *from = layer->weights + ((uint32_t)first * bits >> 3) * 4, *const end = to + 4 * count;
    uint32_t place = (uint32_t)first * bits & 7;
    if (bits == 4 && !odd) {
        if (place) {
            store_word(to, load_word(from) & top);
            from += 4, to += 4;
        }
        for (; to < end - 4; from += 4, to += 8) {
            const uint32_t word = load_word(from);
            store_word(to, word << 4 & top);
            store_word(to + 4, word & top);
        }
        if (to < end) store_word(to, load_word(from) << 4 & top);
        return;
    }
    for (; to < end; to += 4) {
        uint32_t word;
        if ((place += bits) <= 8) {
            word = load_word(from) << (8 - place);
        } else {
            const uint32_t earlier = lanes * (0xFFu >> (place -= 8));
            word = (load_word(from) >> place & earlier) | (load_word(from + 4) << (8 - place) & ~earlier);
            from += 4;
        }
        store_word(to, (word & top) | odd);
    }
}
#endif

HELPER int has_whole_nibble_rows(const byte_layer *layer) {
    return layer->bits == 4 && !layer->odd_bit && !(layer->depth & 4);
}

/* A row of weights as bytes. `spare` has room for them. */
HELPER const int8_t *weight_row(const byte_layer *layer, int32_t row, int32_t depth, int8_t *spare) {
#if HAS_PACKED_WEIGHTS
    if (layer->bits < 8) {
        unpack(layer, row * (depth >> 2), depth >> 2, spare);
        return spare;
    }
#endif
    (void)spare;
    return layer->weights + row * depth;
}
