/* What main.c needs of a machine. */
#include <stdint.h>

int board_read(void *to, uint32_t bytes); /* from inputs.bin; 0 at its end */
void board_write(const void *from, uint32_t bytes); /* to outputs.bin */
uint32_t board_ticks(void);
void board_spin(uint32_t rounds); /* takes two instructions for each round */
