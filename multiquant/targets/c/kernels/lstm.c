/* needs: dot shifted */
/* `gates` is scratch memory for one time step. The tables are indexed from the lowest code, and hold codes less */
/* their zero point. Multipliers named `first` are for the given state, which may have scales of its own. */
typedef struct {
    tensor x, first_h, first_c, h, c, gates;
    int32_t batch, length, features, size, has_state;
    packed_weights kernel, recurrent;
    constants bias, from_x, from_h, from_first_h, gate_shifts;
    int32_t from_gates, from_c, from_first_c, cell_shift, to_h, output_shift;
    constants sigmoids, tanhs, cell_tanhs;
} lstm_step;

HELPER int64_t gate(const int8_t *arena, const lstm_step *s, const constants *table, int32_t index) {
    return item(table, load(arena, &s->gates, index) + s->gates.zero_point - s->gates.low);
}

KERNEL void lstm(int8_t *arena, const lstm_step *s) {
    const int32_t size = s->size;
    for (int32_t sample = 0, row = 0; sample < s->batch; sample++) {
        for (int32_t time = 0; time < s->length; time++, row++) {
            for (int32_t k = 0; k < 4 * size; k++) {
                int64_t total = item(&s->bias, k) + dot(arena, &s->x, row * s->features, &s->kernel, k, k * s->features, s->features);
                total *= item(&s->from_x, k);
                if (time) total += dot(arena, &s->h, (row - 1) * size, &s->recurrent, k, k * size, size) * item(&s->from_h, k);
                else if (s->has_state) total += dot(arena, &s->first_h, sample * size, &s->recurrent, k, k * size, size) * item(&s->from_first_h, k);
                store(arena, &s->gates, k, shifted(total, item(&s->gate_shifts, k), 0));
            }
            for (int32_t k = 0, place = sample * size; k < size; k++, place++) {
                const int64_t forget = gate(arena, s, &s->sigmoids, size + k);
                int64_t total = gate(arena, s, &s->sigmoids, k) * gate(arena, s, &s->tanhs, 2 * size + k) * s->from_gates;
                if (time) total += forget * load(arena, &s->c, place) * s->from_c;
                else if (s->has_state) total += forget * load(arena, &s->first_c, place) * s->from_first_c;
                store(arena, &s->c, place, shifted(total, s->cell_shift, 0));
                total = item(&s->cell_tanhs, load(arena, &s->c, place) + s->c.zero_point - s->c.low);
                store(arena, &s->h, row * size + k, shifted(total * gate(arena, s, &s->sigmoids, 3 * size + k) * s->to_h, s->output_shift, 0));
            }
        }
    }
}
