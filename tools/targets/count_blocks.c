/* A qemu 7.2 plugin that counts how often each block of guest code runs.

   The guest makes a system call that Linux lacks, with a number as its argument. The counts since
   the call before go to $COUNTS/NUMBER, as lines of a count and the block's instructions in hex. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MARK = 4242, INLINE_ADD = 0 };

/* Debian packages no header for these. */
size_t qemu_plugin_tb_n_insns(const void *block);
void *qemu_plugin_tb_get_insn(const void *block, size_t number);
const uint32_t *qemu_plugin_insn_data(const void *instruction);
void qemu_plugin_register_vcpu_tb_exec_inline(void *block, int op, void *counter, uint64_t step);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void (*)(uint64_t, unsigned, int64_t, uint64_t));

int qemu_plugin_version = 1;

typedef struct Counted {
  struct Counted *older;
  uint64_t runs;
  size_t length;
  uint32_t code[];
} Counted;

static Counted *newest;

static void on_translation(uint64_t id, void *block) {
  size_t length = qemu_plugin_tb_n_insns(block);
  Counted *counted = calloc(1, sizeof(Counted) + length * sizeof(uint32_t));
  for (; counted->length < length; counted->length++)
    counted->code[counted->length] = *qemu_plugin_insn_data(qemu_plugin_tb_get_insn(block, counted->length));
  counted->older = newest;
  newest = counted;
  qemu_plugin_register_vcpu_tb_exec_inline(block, INLINE_ADD, &counted->runs, 1);
}

static void on_system_call(uint64_t id, unsigned core, int64_t call, uint64_t number) {
  if (call != MARK) return;
  char path[4096];
  snprintf(path, sizeof path, "%s/%u", getenv("COUNTS"), (unsigned)number);
  FILE *file = fopen(path, "w");
  for (Counted *each = newest; each; each->runs = 0, each = each->older) {
    if (!each->runs) continue;
    fprintf(file, "%lu", each->runs);
    for (size_t at = 0; at < each->length; at++) fprintf(file, " %08x", each->code[at]);
    fputs("\n", file);
  }
  fclose(file);
}

int qemu_plugin_install(uint64_t id, const void *info, int count, char **arguments) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  return 0;
}
