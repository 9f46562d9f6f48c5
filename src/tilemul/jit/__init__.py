"""Writing, compiling, caching and loading LLVM code. Nothing here knows of matrices."""
