/* total / divisor with ties to even, or for a binary result the sign of the total. */
KERNEL int64_t divided(int64_t total, uint64_t divisor, int32_t is_binary) {
    const uint64_t size = total < 0 ? 0 - (uint64_t)total : (uint64_t)total;
    const uint64_t whole = size / divisor, rest = size - whole * divisor;
    const int64_t nearest = (int64_t)(whole + (2 * rest + (whole & 1) > divisor));
    return is_binary ? (total >= 0 ? 1 : -1) : total < 0 ? -nearest : nearest;
}
