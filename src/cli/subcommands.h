#pragma once

#include <span>
#include <string>

namespace roundel::cli {

using Arguments = std::span<const std::string>;

// Each takes the arguments after its name and returns the exit status, or throws.

int run(Arguments arguments);
int dlrm(Arguments arguments);
int dcnv2(Arguments arguments);
int predict(Arguments arguments);
int data(Arguments arguments);
int examine(Arguments arguments);  // `roundel doctor`
int rank(Arguments arguments);
int probe(Arguments arguments);
int keep(Arguments arguments);

}  // namespace roundel::cli
