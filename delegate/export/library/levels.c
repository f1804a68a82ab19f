#include "levels.h"

static bool has_all(uint64_t word, uint64_t bits) { return (word & bits) == bits; }

#ifdef __x86_64__

static const char PROCESSOR[] = "x86_64 CPU";

typedef struct {
  uint32_t eax, ebx, ecx, edx;
} Leaf;

static Leaf cpuid(uint32_t leaf) {
  Leaf found;
  __asm__("cpuid"
          : "=a"(found.eax), "=b"(found.ebx), "=c"(found.ecx), "=d"(found.edx)
          : "a"(leaf), "c"(0));
  return found;
}

// The registers that the system saves when it switches threads.
static uint32_t saved_registers(void) {
  uint32_t low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// The levels are those of targets/cpu.py.
static bool has_level(const char* name) {
  enum { FMA = 1 << 12, OSXSAVE = 1 << 27, AVX = 1 << 28, F16C = 1 << 29 };
  enum { AVX2 = 1 << 5, AVX512F = 1 << 16, AVX512DQ = 1 << 17, AVX512BW = 1 << 30 };
  enum { AVX512VBMI = 1 << 1, AVX512VNNI = 1 << 11, YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
  enum { MOVBE = 1 << 22, POPCNT = 1 << 23, BMI1 = 1 << 3, BMI2 = 1 << 8, LZCNT = 1 << 5 };
  const uint32_t AVX512VL = 1u << 31, MORE_FEATURES = 0x80000001;
  if (!strcmp(name, "sse2")) return true;
  if (cpuid(0).eax < 7 || !has_all(cpuid(1).ecx, FMA | OSXSAVE | AVX | F16C)) return false;
  Leaf extended = cpuid(7);
  if (!has_all(saved_registers(), YMM_STATE) || !has_all(extended.ebx, AVX2)) return false;
  if (!has_all(cpuid(1).ecx, MOVBE | POPCNT) || !has_all(extended.ebx, BMI1 | BMI2)) return false;
  if (!has_all(cpuid(MORE_FEATURES).ecx, LZCNT)) return false;
  if (!strcmp(name, "avx2")) return true;
  if (!has_all(saved_registers(), ZMM_STATE) || !has_all(extended.ecx, AVX512VNNI)) return false;
  if (!has_all(extended.ebx, AVX512F | AVX512DQ | AVX512BW | AVX512VL)) return false;
  if (!strcmp(name, "avx512-vnni")) return true;
  return !strcmp(name, "avx512-vbmi") && has_all(extended.ecx, AVX512VBMI);
}

#else

static const char PROCESSOR[] = "aarch64 CPU";

// The levels are those of targets/cpu.py. Linux reports only what all the cores have.
static bool has_level(const char* name) {
  enum { ASIMD = 1 << 1, FPHP = 1 << 9, ASIMDHP = 1 << 10, ASIMDDP = 1 << 20, I8MM = 1 << 13 };
  uint64_t first = getauxval(AT_HWCAP);
  if (!strcmp(name, "neon")) return has_all(first, ASIMD);
  if (!has_all(first, ASIMD | FPHP | ASIMDHP | ASIMDDP)) return false;
  if (!strcmp(name, "dotprod")) return true;
  return !strcmp(name, "i8mm") && has_all(getauxval(AT_HWCAP2), I8MM);
}

#endif

bool choose_level(int64_t* level, Problem* problem) {
  const char* name = "";
  for (*level = 0; *level < COUNT(Level, MANIFEST->levels); ++*level) {
    name = TEXT_OF(LISTED(Level, MANIFEST->levels)[*level].name);
    if (has_level(name)) return true;
  }
  return fail(problem, "this processor lacks %s, the lowest level that the library has", name);
}

void describe_processor(Problem* name, int64_t level) {
  fail(name, "%s (%s)", PROCESSOR, TEXT_OF(LISTED(Level, MANIFEST->levels)[level].name));
}
