# llama-cpp-python forces this option on in CMake's cache, and never loads the library that it builds.
set(LLAMA_BUILD_COMMON OFF)
