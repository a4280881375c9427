/* An emulated Cortex-M. Its files are the host's, through semihosting. */
#include "board.h"

#include <string.h>

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, READ_BYTES = 1, WRITE_BYTES = 5, FINISHED = 0x20026, FAILED = 0x20023 };

extern char stack_top[];
int main(void);
static uintptr_t inputs, outputs;

static uintptr_t ask_host(uintptr_t operation, uintptr_t argument) {
    register uintptr_t result __asm__("r0") = operation, given __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(given) : "memory");
    return result;
}

static uintptr_t on_file(uintptr_t operation, uintptr_t first, uintptr_t second, uintptr_t third) {
    const uintptr_t arguments[] = {first, second, third};
    return ask_host(operation, (uintptr_t)arguments);
}

int board_read(void *to, uint32_t bytes) {
    return on_file(READ, inputs, (uintptr_t)to, bytes) == 0;
}

void board_write(const void *from, uint32_t bytes) {
    on_file(WRITE, outputs, (uintptr_t)from, bytes);
}

uint32_t board_ticks(void) {
    return *(volatile uint32_t *)COUNTER;
}

void board_spin(uint32_t rounds) {
    __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(rounds) : : "cc");
}

void start(void) {
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* turns on the unit that Helium needs */
    __asm__ volatile("dsb\nisb");
#endif
    inputs = on_file(OPEN, (uintptr_t)"inputs.bin", READ_BYTES, strlen("inputs.bin"));
    outputs = on_file(OPEN, (uintptr_t)"outputs.bin", WRITE_BYTES, strlen("outputs.bin"));
    ask_host(EXIT, main() ? FAILED : FINISHED);
}

static void fault(void) {
    ask_host(EXIT, FAILED);
}

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {start, fault, fault}};
