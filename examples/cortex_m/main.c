/* Runs an exported model on each sample of inputs.bin. outputs.bin gets the ticks of a known loop, and then each */
/* sample's outputs and ticks. emulator.py writes model.h, which includes the model's header and lists its names. */
#include "board.h"
#include "model.h"

#define READ(codes, size) if (!board_read(codes(arena), size * sizeof *codes(arena))) return 0;
#define WRITE(codes, size) board_write(codes(arena), size * sizeof *codes(arena));

static int8_t arena[ARENA_BYTES] __attribute__((aligned(16)));

int main(void) {
    uint32_t ticks = board_ticks();
    board_spin(ROUNDS);
    ticks = board_ticks() - ticks;
    board_write(&ticks, sizeof ticks);
    if (SELF_TEST(arena)) return 1;
    for (;;) {
        INPUTS(READ)
        ticks = board_ticks();
        RUN(arena);
        ticks = board_ticks() - ticks;
        OUTPUTS(WRITE)
        board_write(&ticks, sizeof ticks);
    }
}
