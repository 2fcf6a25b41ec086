/* Which x86 instruction sets can be used. __builtin_cpu_supports would do, but the runtime of
 * zig's compiler answers no to everything. */
#include "system/system.h"

#ifdef __x86_64__

#include <cpuid.h>

/* The bits of XCR0 for the registers that the operating system saves between threads. */
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };

static bool avx2, avx512;

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static void detect(void) {
    unsigned a, b, c, d, saved;
    __cpuid(1, a, b, c, d);
    if (!has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_PCLMUL)) return;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    avx2 = has_all(saved, SAVES_YMM) && has_all(b, bit_AVX2);
    avx512 =
        avx2 && has_all(saved, SAVES_ZMM) && has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ);
}

/* Only once, since in a virtual machine each CPUID takes microseconds. */
static pthread_once_t once = PTHREAD_ONCE_INIT;

bool cpu_has_avx2(void) {
    pthread_once(&once, detect);
    return avx2;
}

bool cpu_has_avx512(void) {
    pthread_once(&once, detect);
    return avx512;
}

#endif
