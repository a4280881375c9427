/* total / 2^shift with ties to even, or for a binary result the sign of the total. */
KERNEL int64_t shifted(int64_t total, int64_t shift, int32_t is_binary) {
    if (is_binary) return total >= 0 ? 1 : -1;
    return shift ? (total + (((int64_t)1 << (shift - 1)) - 1) + (total >> shift & 1)) >> shift : total;
}
