from tinyconv.codegen.llvm.c_library import StreamAdvance as StreamAdvance  # TEMPORARY

Steps = StreamAdvance | None  # TEMPORARY
