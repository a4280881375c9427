/* needs: dot shifted */
/* `gates` and `candidate` are scratch memory for one unit. The tables are indexed from the lowest code, and hold codes */
/* less their zero point. Multipliers named `first` are for the given state, which may have a scale of its own. */
typedef struct {
    constants from_x, from_h, from_first_h, from_bias, shifts;
} gru_sum;

typedef struct {
    tensor x, first_h, h, gates, candidate;
    int32_t batch, length, features, size, has_state, update_first;
    packed_weights kernel, recurrent;
    constants bias;
    gru_sum of_gates, of_candidate;
    int32_t from_n, from_kept, from_first_kept, from_dropped, output_shift;
    constants sigmoids, tanhs;
} gru_step;

/* The table's entry for output `k` of the weights, which is entry `own` of `sum`. `gain` multiplies what comes from h. */
KERNEL int64_t gru_unit(int8_t *arena, const gru_step *s, const gru_sum *sum, const tensor *y, const constants *table,
                        int32_t row, int32_t k, int32_t own, int64_t gain) {
    int64_t total = item(&s->bias, k) + dot(arena, &s->x, row * s->features, &s->kernel, k, k * s->features, s->features);
    total = total * item(&sum->from_x, own) + gain * item(&sum->from_bias, own);
    if (row % s->length) total += gain * dot(arena, &s->h, (row - 1) * s->size, &s->recurrent, k, k * s->size, s->size) * item(&sum->from_h, own);
    else if (s->has_state) total += gain * dot(arena, &s->first_h, row / s->length * s->size, &s->recurrent, k, k * s->size, s->size) * item(&sum->from_first_h, own);
    store(arena, y, 0, shifted(total, item(&sum->shifts, own), 0));
    return item(table, load(arena, y, 0) + y->zero_point - y->low);
}

KERNEL void gru(int8_t *arena, const gru_step *s) {
    const int32_t size = s->size, reset = s->update_first * size, update = size - reset;
    for (int32_t row = 0; row < s->batch * s->length; row++) {
        for (int32_t k = 0; k < size; k++) {
            const int64_t r = gru_unit(arena, s, &s->of_gates, &s->gates, &s->sigmoids, row, reset + k, reset + k, 1);
            const int64_t z = gru_unit(arena, s, &s->of_gates, &s->gates, &s->sigmoids, row, update + k, update + k, 1);
            const int64_t n = gru_unit(arena, s, &s->of_candidate, &s->candidate, &s->tanhs, row, 2 * size + k, k, r);
            int64_t total = n * s->from_n - z * n * s->from_dropped;
            if (row % s->length) total += z * load(arena, &s->h, (row - 1) * size + k) * s->from_kept;
            else if (s->has_state) total += z * load(arena, &s->first_h, row / s->length * size + k) * s->from_first_kept;
            store(arena, &s->h, row * size + k, shifted(total, s->output_shift, 0));
        }
    }
}
