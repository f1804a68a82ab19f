"""The native code with which several threads replay a list of steps, as LLVM IR.

Each thread goes through the steps by itself. It takes work items from its own share of a step,
then from the others' shares, so a fast core does more and a late thread is not waited for.
"""

from string import Template

WORDS_PER_LINE = 16  # 128 bytes, so that no two counters share a cache line
# A pool is an array of lines. These are the words of its first line, which rarely changes.
WORKERS, ACQUIRE, RELEASE, YIELD = range(4)
# Then come the posted job, two counters, and two lines for each thread.
JOB_LINE, FINISHED_LINE, INSIDE_LINE, FIRST_THREAD_LINE = range(1, 5)
# The words of a thread's second line. Its first is the cursor into its share.
ASLEEP, LOCK, POOL, NUMBER = range(4)
STEP_WORDS = 4  # its function, its table, its work items, and whether helpers take part

SPINS_BEFORE_SLEEP = 20_000  # under a millisecond, which bridges calls made in a loop
SPINS_BEFORE_YIELD = 2_000

# How to wait a moment, how to read and set the thread's floating-point mode, and the bits of that
# mode which flush denormals to zero. A denormal can cost a hundred times an ordinary number.
_ARCHITECTURES = {
    "x86_64": (
        "call void @llvm.x86.sse2.pause()",
        "%slot = alloca i64\n store i64 0, ptr %slot\n call void @llvm.x86.sse.stmxcsr(ptr %slot)\n"
        "%mode = load i64, ptr %slot",
        "%slot = alloca i64\n store i64 %mode, ptr %slot\n"
        "call void @llvm.x86.sse.ldmxcsr(ptr %slot)",
        1 << 15 | 1 << 6,  # MXCSR's FTZ and DAZ
    ),
    "aarch64": (
        "call void @llvm.aarch64.isb(i32 15)",
        "%mode = call i64 @llvm.aarch64.get.fpcr()",
        "call void @llvm.aarch64.set.fpcr(i64 %mode)",
        1 << 24,  # FPCR's FZ
    ),
}

_SOURCE = Template("""
%Line = type [16 x i64]
%Step = type { ptr, ptr, i64, i64 }
%Job = type { ptr, i64, i64, i64 }  ; steps (null between calls), their count, float mode, serial

define internal i64 @get_mode() nounwind {
  $get_mode
  ret i64 %mode
}

define internal void @set_mode(i64 %mode) nounwind {
  $set_mode
  ret void
}

; Returns the mode to restore.
define internal i64 @flush_denormals() nounwind {
  %before = call i64 @get_mode()
  %flushing = or i64 %before, $flush_bits
  call void @set_mode(i64 %flushing)
  ret i64 %before
}

; Spins until the counter lies from %low to %high.
define internal void @await(ptr %pool, ptr %counter, i64 %low, i64 %high) nounwind {
entry:
  br label %look
look:
  %spins = phi i64 [0, %entry], [%more, %relax], [%more, %yield]
  %seen = load atomic i64, ptr %counter seq_cst, align 8
  %above = icmp uge i64 %seen, %low
  %below = icmp ule i64 %seen, %high
  %arrived = and i1 %above, %below
  br i1 %arrived, label %done, label %relax
relax:
  $pause
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %spins, $SPINS_BEFORE_YIELD
  br i1 %patient, label %look, label %yield
yield:  ; the thread that we wait for may need this core
  %yield.at = getelementptr i64, ptr %pool, i64 $YIELD
  %yield.function = load ptr, ptr %yield.at
  call i32 %yield.function()
  br label %look
done:
  ret void
}

; Runs the work items from %first to %end of a step.
define internal void @run_items(ptr %step, i64 %first, i64 %end) nounwind {
entry:
  %function = load ptr, ptr %step
  %table.at = getelementptr %Step, ptr %step, i64 0, i32 1
  %table = load ptr, ptr %table.at
  br label %loop
loop:
  %item = phi i64 [%first, %entry], [%next, %loop]
  %thread = trunc i64 %item to i32
  call void %function(ptr %table, i32 %thread)
  %next = add i64 %item, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}

; Runs what is left of one thread's share, and returns how many items that was.
; Items are numbered across all steps, so a cursor only grows and needs no reset between them.
define internal i64 @drain(ptr %step, ptr %cursor, i64 %base, i64 %first, i64 %end) nounwind {
entry:
  br label %look
look:
  %count = phi i64 [0, %entry], [%count, %claim], [%sum, %work]
  %seen = load atomic i64, ptr %cursor monotonic, align 8
  %from = call i64 @llvm.umax.i64(i64 %seen, i64 %first)
  %any = icmp ult i64 %from, %end
  br i1 %any, label %claim, label %done
claim:  ; a third of what is left: few claims, and little for the last thread to finish alone
  %left = sub i64 %end, %from
  %rounded = add i64 %left, 2
  %taken = udiv i64 %rounded, 3
  %to = add i64 %from, %taken
  %swap = cmpxchg ptr %cursor, i64 %seen, i64 %to monotonic monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %work, label %look
work:
  %own.from = sub i64 %from, %base
  %own.to = sub i64 %to, %base
  call void @run_items(ptr %step, i64 %own.from, i64 %own.to)
  %sum = add i64 %count, %taken
  br label %look
done:
  ret i64 %count
}

; One thread's part of every step. Returns the number of items in them all.
define internal i64 @take_part(ptr %pool, i64 %me, ptr %steps, i64 %count) nounwind {
entry:
  %workers = load i64, ptr %pool
  %finished = getelementptr %Line, ptr %pool, i64 $FINISHED_LINE
  %is.caller = icmp eq i64 %me, 0
  br label %begin
begin:
  %position = phi i64 [0, %entry], [%position.next, %advance]
  %base = phi i64 [0, %entry], [%base.next, %advance]
  %step = getelementptr %Step, ptr %steps, i64 %position
  %items.at = getelementptr %Step, ptr %step, i64 0, i32 2
  %items = load i64, ptr %items.at
  %shared.at = getelementptr %Step, ptr %step, i64 0, i32 3
  %shared = load i64, ptr %shared.at
  %is.shared = icmp ne i64 %shared, 0
  %involved = or i1 %is.shared, %is.caller
  br i1 %involved, label %wait, label %advance
wait:
  call void @await(ptr %pool, ptr %finished, i64 %base, i64 -1)
  br i1 %is.shared, label %share, label %alone
alone:
  call void @run_items(ptr %step, i64 0, i64 %items)
  atomicrmw add ptr %finished, i64 %items release
  br label %advance
share:
  %turn = phi i64 [0, %wait], [%turn.next, %shared.one]
  %unwrapped = add i64 %me, %turn
  %owner = urem i64 %unwrapped, %workers
  %low = mul i64 %items, %owner
  %high = add i64 %low, %items
  %low.share = udiv i64 %low, %workers
  %high.share = udiv i64 %high, %workers
  %first = add i64 %base, %low.share
  %end = add i64 %base, %high.share
  %lines = getelementptr %Line, ptr %pool, i64 $FIRST_THREAD_LINE
  %cursor = getelementptr [2 x %Line], ptr %lines, i64 %owner
  %ran = call i64 @drain(ptr %step, ptr %cursor, i64 %base, i64 %first, i64 %end)
  %ran.any = icmp ne i64 %ran, 0
  br i1 %ran.any, label %announce, label %shared.one
announce:
  atomicrmw add ptr %finished, i64 %ran release
  br label %shared.one
shared.one:
  %turn.next = add i64 %turn, 1
  %progress = load atomic i64, ptr %finished monotonic, align 8
  %goal = add i64 %base, %items
  %unfinished = icmp ult i64 %progress, %goal
  %others = icmp ult i64 %turn.next, %workers
  %steal = and i1 %unfinished, %others
  br i1 %steal, label %share, label %advance
advance:
  %base.next = add i64 %base, %items
  %position.next = add i64 %position, 1
  %more = icmp ult i64 %position.next, %count
  br i1 %more, label %begin, label %done
done:
  ret i64 %base.next
}

define void @run_alone(ptr %steps, i64 %count) nounwind {
entry:
  %callers.mode = call i64 @flush_denormals()
  br label %loop
loop:
  %position = phi i64 [0, %entry], [%next, %loop]
  %step = getelementptr %Step, ptr %steps, i64 %position
  %items.at = getelementptr %Step, ptr %step, i64 0, i32 2
  %items = load i64, ptr %items.at
  call void @run_items(ptr %step, i64 0, i64 %items)
  %next = add i64 %position, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  call void @set_mode(i64 %callers.mode)
  ret void
}

define void @run_together(ptr %pool, ptr %steps, i64 %count) nounwind {
entry:
  %callers.mode = call i64 @flush_denormals()
  %workers = load i64, ptr %pool
  %job = getelementptr %Line, ptr %pool, i64 $JOB_LINE
  %finished = getelementptr %Line, ptr %pool, i64 $FINISHED_LINE
  %inside = getelementptr %Line, ptr %pool, i64 $INSIDE_LINE
  %lines = getelementptr %Line, ptr %pool, i64 $FIRST_THREAD_LINE
  store i64 0, ptr %finished
  br label %reset
reset:
  %owner = phi i64 [0, %entry], [%owner.next, %reset]
  %cursor = getelementptr [2 x %Line], ptr %lines, i64 %owner
  store i64 0, ptr %cursor
  %owner.next = add i64 %owner, 1
  %more = icmp ult i64 %owner.next, %workers
  br i1 %more, label %reset, label %post
post:
  %count.at = getelementptr %Job, ptr %job, i64 0, i32 1
  store i64 %count, ptr %count.at
  %mode = call i64 @get_mode()
  %mode.at = getelementptr %Job, ptr %job, i64 0, i32 2
  store i64 %mode, ptr %mode.at
  store atomic ptr %steps, ptr %job seq_cst, align 8
  %serial.at = getelementptr %Job, ptr %job, i64 0, i32 3
  atomicrmw add ptr %serial.at, i64 1 seq_cst
  br label %rouse
rouse:
  %helper = phi i64 [1, %post], [%helper.next, %roused]
  %own = getelementptr [2 x %Line], ptr %lines, i64 %helper, i64 1
  %asleep = atomicrmw xchg ptr %own, i64 0 seq_cst
  %is.asleep = icmp ne i64 %asleep, 0
  br i1 %is.asleep, label %unlock, label %roused
unlock:
  %lock.at = getelementptr i64, ptr %own, i64 $LOCK
  %lock = load ptr, ptr %lock.at
  %release.at = getelementptr i64, ptr %pool, i64 $RELEASE
  %release = load ptr, ptr %release.at
  call void %release(ptr %lock)
  br label %roused
roused:
  %helper.next = add i64 %helper, 1
  %others = icmp ult i64 %helper.next, %workers
  br i1 %others, label %rouse, label %work
work:
  %total = call i64 @take_part(ptr %pool, i64 0, ptr %steps, i64 %count)
  call void @await(ptr %pool, ptr %finished, i64 %total, i64 -1)
  ; The steps may be freed once we return, so no helper may still be reading them.
  store atomic ptr null, ptr %job seq_cst, align 8
  call void @await(ptr %pool, ptr %inside, i64 0, i64 0)
  call void @set_mode(i64 %callers.mode)
  ret void
}

; A helper thread's whole life. It is given its second line.
define void @help(ptr %own) nounwind {
entry:
  %pool.at = getelementptr i64, ptr %own, i64 $POOL
  %pool = load ptr, ptr %pool.at
  %me.at = getelementptr i64, ptr %own, i64 $NUMBER
  %me = load i64, ptr %me.at
  %job = getelementptr %Line, ptr %pool, i64 $JOB_LINE
  %serial.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %inside = getelementptr %Line, ptr %pool, i64 $INSIDE_LINE
  br label %look
look:
  %last = phi i64 [0, %entry], [%last, %relax], [%last, %withdraw], [%last, %sleep],
    [%serial, %leave]
  %spins = phi i64 [0, %entry], [%more, %relax], [0, %withdraw], [0, %sleep], [0, %leave]
  %serial = load atomic i64, ptr %serial.at seq_cst, align 8
  %news = icmp ne i64 %serial, %last
  br i1 %news, label %enter, label %relax
relax:
  $pause
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %spins, $SPINS_BEFORE_SLEEP
  br i1 %patient, label %look, label %doze
doze:
  store atomic i64 1, ptr %own seq_cst, align 8
  %latest = load atomic i64, ptr %serial.at seq_cst, align 8
  %missed = icmp ne i64 %latest, %last
  br i1 %missed, label %withdraw, label %sleep
withdraw:  ; if the caller has taken the flag, it releases the lock, which we must then take
  %flag = atomicrmw xchg ptr %own, i64 0 seq_cst
  %unseen = icmp ne i64 %flag, 0
  br i1 %unseen, label %look, label %sleep
sleep:
  %lock.at = getelementptr i64, ptr %own, i64 $LOCK
  %lock = load ptr, ptr %lock.at
  %acquire.at = getelementptr i64, ptr %pool, i64 $ACQUIRE
  %acquire = load ptr, ptr %acquire.at
  call i32 %acquire(ptr %lock, i32 1)
  br label %look
enter:
  atomicrmw add ptr %inside, i64 1 seq_cst
  %steps = load atomic ptr, ptr %job seq_cst, align 8
  %open = icmp ne ptr %steps, null
  br i1 %open, label %work, label %leave
work:
  %count.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %count = load i64, ptr %count.at
  %mode.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %mode = load i64, ptr %mode.at
  call void @set_mode(i64 %mode)
  call i64 @take_part(ptr %pool, i64 %me, ptr %steps, i64 %count)
  br label %leave
leave:
  atomicrmw sub ptr %inside, i64 1 seq_cst
  br label %look
}
""")


def source(architecture: str) -> str:
    unknown = "", "%mode = add i64 0, 0", "", 0
    names = "pause", "get_mode", "set_mode", "flush_bits"
    own = dict(zip(names, _ARCHITECTURES.get(architecture, unknown), strict=True))
    layout = {name: value for name, value in globals().items() if isinstance(value, int)}
    return _SOURCE.substitute(layout | own)
