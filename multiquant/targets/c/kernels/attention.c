/* needs: tensor constants divided shifted walk */
/* One query at a time, with its weights in `row`. `heads` walks through q, k and v, and `others` through bias and mask. */
/* `unseen` is for a query that sees no key: 0 gives it zeros, 1 even weights, and 2 those without the mask. */
typedef struct {
    tensor q, k, v, bias, mask, row, y;
    int32_t queries, keys, features, width, has_mask, causal, unseen;
    int32_t bias_down, bias_across, mask_down, mask_across;
    int32_t from_product, from_bias, score_shift, multiplier, shift, farthest, fine_bits, mean_bits;
    constants weights, fine_weights;
    walk heads, others;
} attention_step;

HELPER int32_t is_seen(const int8_t *arena, const attention_step *s, const cursor *other, int32_t query, int32_t key) {
    if (s->causal && key > query) return 0;
    return !s->has_mask || load(arena, &s->mask, other->at[1] + query * s->mask_down + key * s->mask_across);
}

HELPER int64_t score_of(const int8_t *arena, const attention_step *s, const cursor *head, const cursor *other, int32_t query, int32_t key) {
    const int32_t q = head->at[0] + query * s->features, k = head->at[1] + key * s->features;
    const int32_t bias = s->from_bias ? load(arena, &s->bias, other->at[0] + query * s->bias_down + key * s->bias_across) : 0;
    int64_t total = 0;
    for (int32_t i = 0; i < s->features; i++) total += (int64_t)load(arena, &s->q, q + i) * load(arena, &s->k, k + i);
    return total * s->from_product + (int64_t)bias * s->from_bias;
}

HELPER int64_t weight_at(const attention_step *s, int64_t gap) {
    const int64_t steps = shifted(gap, s->score_shift, 0);
    const int32_t distance = steps > s->farthest ? s->farthest : (int32_t)steps;
    const int64_t weight = item(&s->weights, distance >> s->fine_bits);
    return s->fine_bits ? shifted(weight * item(&s->fine_weights, distance & ((1 << s->fine_bits) - 1)), 24, 0) : weight;
}

KERNEL void attention(int8_t *arena, const attention_step *s) {
    cursor head = {{0}, {0}}, other = {{0}, {0}};
    int32_t index = 0, key;
    do {
        for (int32_t query = 0; query < s->queries; query++) {
            int32_t sees = 0;
            int64_t top = INT64_MIN;
            uint64_t total = 0;
            for (key = 0; key < s->keys; key++) sees |= is_seen(arena, s, &other, query, key);
            for (int32_t pass = 0; pass < 2; pass++) { /* the highest score, and then the weights */
                for (key = 0; key < s->keys; key++) {
                    const int32_t counts = sees ? is_seen(arena, s, &other, query, key) : s->unseen;
                    const int64_t score = counts && (sees || s->unseen == 2) ? score_of(arena, s, &head, &other, query, key) : 0;
                    const int64_t weight = pass && counts ? weight_at(s, top - score) : 0;
                    top = counts && score > top ? score : top;
                    store(arena, &s->row, key, weight), total += (uint64_t)weight;
                }
            }
            for (int32_t column = 0; column < s->width; column++) {
                int64_t sum = 0;
                for (key = 0; key < s->keys; key++)
                    sum += (int64_t)load(arena, &s->row, key) * load(arena, &s->v, head.at[2] + key * s->width + column);
                store(arena, &s->y, index++, shifted(divided(sum * ((int64_t)1 << s->mean_bits), total ? total : 1, 0) * s->multiplier, s->shift, s->y.is_binary));
            }
        }
        advance(&s->others, &other);
    } while (advance(&s->heads, &head));
}
