#include "bindings/python/errors.h"

#include <cstring>

#include <nanobind/nanobind.h>

#include "roundel/errors.h"

namespace nb = nanobind;

namespace roundel::python {
namespace {

template <typename... Extra>
void raise_as(const char* name, const Error& error, Extra... extra) {
  const nb::object type = nb::module_::import_("roundel.errors").attr(name);
  // A name from C++ or from a framework need not be valid UTF-8.
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
      error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
  PyErr_SetObject(type.ptr(), type(message, extra...).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const UsageError& error) {
    raise_as("UsageError", error);
  } catch (const NotInitializedError& error) {
    raise_as("NotInitializedError", error);
  } catch (const MismatchError& error) {
    raise_as("MismatchError", error);
  } catch (const PeerLostError& error) {
    raise_as("PeerLostError", error, error.rank());
  } catch (const ShutdownError& error) {
    raise_as("ShutdownError", error);
  } catch (const Error& error) {
    raise_as("CollectiveError", error);
  }
}

}  // namespace

void translate_errors() { nb::register_exception_translator(translate); }

}  // namespace roundel::python
