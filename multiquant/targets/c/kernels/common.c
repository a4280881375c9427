#if defined(__GNUC__)
#define HELPER static inline __attribute__((always_inline, unused))
#define KERNEL static __attribute__((noinline))
#define WORD_ALIGNED __attribute__((aligned(4)))
#define MAY_ALIAS __attribute__((may_alias))
#else
#define HELPER static inline
#define KERNEL static
#define WORD_ALIGNED
#define MAY_ALIAS
#endif

HELPER int32_t clamped(int32_t x, int32_t low, int32_t high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}
