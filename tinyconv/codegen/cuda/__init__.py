"""The loop IR as CUDA C."""

from tinyconv.codegen.cuda.module import Launch, Source, emit_source

__all__ = ["Launch", "Source", "emit_source"]
