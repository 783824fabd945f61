#pragma once

namespace roundel::python {

/// Makes each C++ error surface as its namesake in `roundel.errors`.
void translate_errors();

}  // namespace roundel::python
