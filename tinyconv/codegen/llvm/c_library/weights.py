"""Emits an exported library's weights, and the functions by which its contexts share them.

The object file has the weights at their own size. The first context prepacks them into the heap,
and the last to be destroyed frees them.
"""

from __future__ import annotations

from tinyconv.codegen.llvm.c_library.spec import LibrarySpec

# As IR text, the weights would take minutes to compile. So their array starts with this marker, by
# which the exporter finds it in the object file and writes them in.
PLACEHOLDER = b"tinyconv: the stored weights follow this marker"

WEIGHTS = """\
; LLVM must neither fold these stand-in values into the code nor drop them.
@weights.stored = internal externally_initialized constant <{{ [{marked} x i8], [{rest} x i8] }}>
    <{{ [{marked} x i8] c"{placeholder}", [{rest} x i8] zeroinitializer }}>, align 64
@weights.sources = internal constant [{source_count} x ptr] [{sources}]
@weights.packed = internal global ptr null
@weights.users = internal global i64 0
@weights.busy = internal global i64 0  ; a spin lock, which guards the two above

define internal void @weights.lock() {{
entry:
  br label %try
try:
  %was = atomicrmw xchg ptr @weights.busy, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %done, label %wait
wait:
  call void @host.yield()
  br label %try
done:
  ret void
}}

; Returns the prepacked weights, or null if memory has run out.
define internal ptr @weights.prepack(ptr %pool) {{
entry:
  %packed = call ptr @tinyconv_allocate(i64 {packed_bytes})
  %scratch = call ptr @tinyconv_allocate(i64 {scratch_bytes})
  %has.packed = icmp ne ptr %packed, null
  %has.scratch = icmp ne ptr %scratch, null
  %has.both = and i1 %has.packed, %has.scratch
  br i1 %has.both, label %fill, label %fail
fill:
  call void @tinyconv_prepack({plan}, ptr @weights.sources, ptr %packed, ptr %scratch, ptr %pool)
  call void @tinyconv_free(ptr %scratch)
  ret ptr %packed
fail:
  call void @tinyconv_free(ptr %packed)
  call void @tinyconv_free(ptr %scratch)
  ret ptr null
}}

; Returns the shared weights, or null. Either way, the caller must release them.
define internal ptr @weights.acquire(ptr %pool) {{
entry:
  call void @weights.lock()
  atomicrmw add ptr @weights.users, i64 1 monotonic
  %present = load ptr, ptr @weights.packed
  %absent = icmp eq ptr %present, null
  br i1 %absent, label %prepack, label %done
prepack:
  %new = call ptr @weights.prepack(ptr %pool)
  store ptr %new, ptr @weights.packed
  br label %done
done:
  %packed = phi ptr [%present, %entry], [%new, %prepack]
  store atomic i64 0, ptr @weights.busy release, align 8
  ret ptr %packed
}}

define internal void @weights.release() {{
entry:
  call void @weights.lock()
  %users = atomicrmw sub ptr @weights.users, i64 1 monotonic
  %last = icmp eq i64 %users, 1
  br i1 %last, label %free, label %done
free:
  %packed = load ptr, ptr @weights.packed
  call void @tinyconv_free(ptr %packed)
  store ptr null, ptr @weights.packed
  br label %done
done:
  store atomic i64 0, ptr @weights.busy release, align 8
  ret void
}}
"""


def emit_weights(spec: LibrarySpec) -> str:
    """Returns the LLVM IR of the stored weights, `@weights.acquire` and `@weights.release`."""
    stored = spec.stored
    plan, *sources = (
        f"ptr getelementptr (i8, ptr @weights.stored, i64 {offset})" for offset in stored.offsets
    )
    return WEIGHTS.format(
        placeholder=PLACEHOLDER.decode(),
        marked=len(PLACEHOLDER),
        rest=stored.bytes - len(PLACEHOLDER),
        plan=plan,
        source_count=len(sources),
        sources=", ".join(sources),
        packed_bytes=spec.module.weight_bytes,
        scratch_bytes=stored.scratch_bytes,
    )
