/* The least firmware that runs an exported policy's self-test on a Cortex-M4 with an FPU.
 * A policy has no variables outside its stack, so there is nothing to initialise but the FPU. */

int SELF_TEST(void); /* Give its name to the compiler, as in -DSELF_TEST=policy_self_test. */

extern char stack_top[];

/* Ask the debugger, or QEMU, to end with status 0 or 1, by Arm's semihosting call SYS_EXIT. */
static void finish(int passed)
{
    register long operation __asm__("r0") = 0x18;
    register long reason __asm__("r1") = passed ? 0x20026 : 0x20023;
    __asm__ volatile("bkpt 0xab" : : "r"(operation), "r"(reason));
}

static void fault(void)
{
    finish(0);
}

void start(void)
{
    *(volatile unsigned long *)0xE000ED88 |= 0xFUL << 20; /* CPACR: give access to the FPU. */
    __asm__ volatile("dsb\n isb");
    finish(SELF_TEST());
}

static const struct {
    char *stack;
    void (*handlers[3])(void); /* Reset, NMI and hard fault. */
} vectors __attribute__((section(".vectors"), used)) = {stack_top, {start, fault, fault}};
