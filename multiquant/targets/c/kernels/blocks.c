/* needs: bytes */
/* Kernels take four pixels at a time, whose results lie at `places` from `output`. If fewer are left, the last is repeated. */
#ifdef USES_HELIUM
/* `count` channels, up to four, of four pixels. `sums` has a vector for each pixel. */
HELPER void store_channels(const byte_layer *layer, int32_t channel, int32_t count, const int32x4_t sums[4], int8_t *output, const int32_t places[4]) {
    const mve_pred16_t some = vctp32q((uint32_t)count);
    const int32x4_t bias = vldrwq_z_s32(layer->bias + channel, some);
    const int32x4_t multiplier = layer->scale_step ? vldrwq_z_s32(layer->multipliers + channel, some) : vdupq_n_s32(layer->multipliers[0]);
    const int32x4_t shift = vnegq_s32(layer->scale_step ? vldrbq_z_s32(layer->shifts + channel, some) : vdupq_n_s32(layer->shifts[0]));
    const int32x4_t down = HAS_LEFT_SHIFTS ? vminq_s32(shift, vdupq_n_s32(-1)) : shift;
    const int32x4_t low = vdupq_n_s32(layer->low), high = vdupq_n_s32(layer->high);
    const int32_t zero_point = layer->output_zero_point, excess = -layer->excess;
#pragma GCC unroll 4
    for (int32_t slot = 0; slot < 4; slot++) {
        int32x4_t total = vaddq_s32(HAS_PACKED_WEIGHTS ? vshlq_r_s32(sums[slot], excess) : sums[slot], bias);
        if (HAS_LEFT_SHIFTS) total = vshlq_s32(total, vmaxq_s32(shift, vdupq_n_s32(0)));
        int32x4_t upper = vmulhq_s32(total, multiplier);
        if (HAS_TIES) {
            const int32x4_t is_exact = vshrq_n_s32(vclzq_s32(vmulq_s32(total, multiplier)), 5);
            upper = vsubq_s32(upper, vbicq_s32(is_exact, vshlq_s32(upper, down)));
        }
        const int32x4_t code = vminq_s32(vmaxq_s32(vaddq_n_s32(vrshlq_s32(upper, down), zero_point), low), high);
        if (count >= 4) vstrbq_s32(output + channel + places[slot], code);
        else vstrbq_p_s32(output + channel + places[slot], code, some);
    }
}
#else
HELPER void store_channel(const byte_layer *layer, int32_t channel, const int32_t sums[4], int8_t *output, const int32_t places[4]) {
    const scaling s = scaling_of(layer, channel);
    const int32_t excess = layer->excess, low = layer->low, high = layer->high;
    int8_t *const to = output + channel;
    to[0] = requantized(sums[0], &s, excess, low, high);
    to[places[1]] = requantized(sums[1], &s, excess, low, high);
    to[places[2]] = requantized(sums[2], &s, excess, low, high);
    to[places[3]] = requantized(sums[3], &s, excess, low, high);
}
#endif
