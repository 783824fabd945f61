// Prints the kernels, for the test that gives them to NVIDIA's assembler.

#include <cstdio>

#include "cuda/converter.h"

int main() { return std::fputs(roundel::cuda::converter_source().c_str(), stdout) < 0 ? 1 : 0; }
