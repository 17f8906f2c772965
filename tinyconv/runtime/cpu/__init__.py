"""Machine code from LLVM, loaded and called in this process."""
