/* The sum of two tensors of bytes of one shape. Each code times `gain` and its multiplier is in units of 2^-32. */
typedef struct {
    int32_t first, second, output, count, gain;
    int32_t first_zero_point, second_zero_point, first_multiplier, second_multiplier;
    int32_t output_zero_point, low, high;
} byte_sum;

KERNEL void add_bytes(int8_t *arena, const byte_sum *step) {
    const byte_sum s = *step;
    const int8_t *a = arena + s.first, *b = arena + s.second;
    const int32_t a_offset = -s.first_zero_point * s.gain, b_offset = -s.second_zero_point * s.gain;
    for (int8_t *y = arena + s.output, *const end = y + s.count; y != end; y++) {
        const int64_t total = (int64_t)(*a++ * s.gain + a_offset) * s.first_multiplier +
                              (int64_t)(*b++ * s.gain + b_offset) * s.second_multiplier;
        const int32_t below = (int32_t)(total >> 32);
        const int32_t nearest = below + ((uint32_t)total > 0x80000000u - ((uint32_t)below & 1));
        *y = (int8_t)clamped(nearest + s.output_zero_point, s.low, s.high);
    }
}
