"""Renders OpenCL kernels that each run many steps of a plan, for PoCL on a processor.

There a launch costs as much as a small layer, as threads sleep and wake around it. In a relay each
work group goes through the steps by itself, as the CPU backend's threads do. It waits only for
items that a running group has taken, so it needs no group to start.
"""

from collections.abc import Sequence

from delegate.codegen.kernel import Kernel, Space
from delegate.codegen.opencl import render_functions

MOST_BUFFERS = 24
MOST_FUNCTIONS = 8  # in one relay. The driver compiles it in one call, which Ctrl-C must wait for.
GROUPS_PER_SHARE = 4  # PoCL hands a thread several groups at once, and every thread must get one
LINE_WORDS = 32  # between counters, so that no two share a cache line

# `table[s]` locates step s: its function, its items, the range of each share's counter while it
# runs, and then its operands. The first line of counters has the items done and the groups
# started, and each share has a line.
RELAY = """
__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void relay{number}({parameters}, __global const int* table, volatile __global int* counters,
    int first, int end) {{
  __global uchar* buffers[] = {{{buffers}}};
  int shares = get_num_groups(0) / {spare};
  if (*counters >= table[table[end - 1] + 3] * shares) return;
  int own = atomic_inc(counters + 1);
  for (int s = first; s < end; s++) {{
    __global const int* step = table + table[s];
    int start = step[2], stop = step[3], taken = 0;
    for (int turn = 0; turn < shares; turn++) {{
      int share = (own + turn) % shares;
      volatile __global int* next = counters + (share + 1) * {line};
      for (int at = *next; at < stop; at = *next) {{
        if (atomic_cmpxchg(next, at, at + 1) != at) continue;
        int item = share * (stop - start) + at - start;
        if (item < step[1]) switch (step[0]) {{
{cases}
        }}
        taken++;
      }}
    }}
    if (taken) atomic_add(counters, taken);
    while (*counters < stop * shares) {{
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }}
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
  }}
}}
"""
HEADER_WORDS = 4


def can_relay(kernels: Sequence[Kernel]) -> bool:
    shared = any(array.space is Space.SHARED for each in kernels for array in each.arrays)
    return not shared and all(each.group_size == 1 for each in kernels)


def legs_of(functions: Sequence[int]) -> list[range]:
    """The steps that each relay runs."""
    starts, seen = [], set[int]()
    for position, function in enumerate(functions):
        if not seen or len(seen | {function}) > MOST_FUNCTIONS:
            starts.append(position)
            seen.clear()
        seen.add(function)
    return list(map(range, starts, [*starts[1:], len(functions)]))


def render_relays(kernels: Sequence[Kernel]) -> tuple[str, list[int]]:
    """As `render_program`, with `relay<number>` for each leg as well."""
    source, functions = render_functions(kernels)
    buffers = [f"buffer{slot}" for slot in range(MOST_BUFFERS)]
    for number, leg in enumerate(legs_of(functions)):
        used = {functions[step]: kernels[step] for step in leg}
        source += RELAY.format(
            number=number,
            parameters=", ".join(f"__global uchar* {name}" for name in buffers),
            buffers=", ".join(buffers),
            line=LINE_WORDS,
            spare=GROUPS_PER_SHARE,
            cases="\n".join(map(_case, used, used.values())),
        )
    return source, functions


def _case(function: int, kernel: Kernel) -> str:
    pairs = 2 * len(kernel.bindings)
    words = [f"step[{HEADER_WORDS + i}]" for i in range(pairs + kernel.arguments)]
    words[:pairs:2] = [f"buffers[{word}]" for word in words[:pairs:2]]
    return f"          case {function}: work{function}({', '.join([*words, 'item'])}); break;"
