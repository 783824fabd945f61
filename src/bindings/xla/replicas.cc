#include "bindings/xla/replicas.h"

#include <algorithm>
#include <cstddef>
#include <deque>
#include <mutex>
#include <span>
#include <vector>

#include "roundel/replicas.h"
#include "roundel/runtime.h"

namespace roundel::xla {
namespace {

/// Of either sign. The floating types all keep that in their last byte's highest bit.
bool is_zero(const ConstTensorView& tensor) {
  const std::size_t size = size_of(tensor.dtype);
  const std::span bytes(static_cast<const unsigned char*>(tensor.data),
                        element_count(tensor.shape) * size);
  for (std::size_t first = 0; first < bytes.size(); first += size) {
    unsigned bits = bytes[first + size - 1] & 0x7FU;
    for (std::size_t index = 0; index + 1 < size; ++index) bits |= bytes[first + index];
    if (bits != 0) return false;
  }
  return true;
}

using Sketches = std::optional<std::vector<float>>;

/// The function gives nothing for as long as a GPU is working on them.
std::function<Sketches()> sketch_operands(const Call& call, std::size_t operands) {
  const bool with_gradients = call.integer("with_gradients").value_or(0) != 0;
  const std::size_t variables = operands / (with_gradients ? 2 : 1);
  std::vector<ConstTensorView> weights;
  std::vector<ConstTensorView> gradients;
  std::size_t total = 0;
  for (std::size_t index = 0; index < variables; ++index) {
    total += element_count(weights.emplace_back(call.input(index)).shape);
    if (with_gradients) gradients.push_back(call.input(variables + index));
  }
  const std::size_t block = sketch_block(total);
  if (const auto& stream = call.stream()) return sketch_on_gpu(*stream, weights, gradients, block);

  std::vector<float> sketches;
  for (std::size_t index = 0; index < variables; ++index) {
    const std::size_t begin = sketches.size();
    append_sketches(weights[index], block, sketches);
    if (!with_gradients || !is_zero(gradients[index])) continue;
    for (std::size_t norm = begin + kSketchProjections; norm < sketches.size();
         norm += kSketchValues) {
      sketches[norm] = -sketches[norm];
    }
  }
  return [sketches = std::move(sketches)] { return sketches; };
}

struct Report {
  std::weak_ptr<ReplicaCheck> check;
  int model;
  std::int64_t ticket;
  std::string manifest;
  std::function<Sketches()> sketches;
};

/// Sends, in order, the reports whose sketches are ready by now.
void send_ready(std::optional<Report> added) {
  static std::mutex mutex;
  static auto* const kUnsent = new std::deque<Report>;
  const std::scoped_lock lock(mutex);
  if (added) kUnsent->push_back(*std::move(added));
  for (; !kUnsent->empty(); kUnsent->pop_front()) {
    const Report& first = kUnsent->front();
    const std::shared_ptr<ReplicaCheck> check = first.check.lock();
    if (!check) continue;
    const Sketches sketches = first.sketches();
    if (!sketches) return;
    check->report(first.model, first.ticket, first.manifest, *sketches);
  }
}

}  // namespace

void check_replicas(const Call& call) {
  const auto number = [&](std::string_view name) {
    return static_cast<int>(call.integer(name).value_or(0));
  };
  const std::size_t operands = call.input_count();
  call.write_token();
  const auto check = current_runtime()->replica_check(number("process_set"));
  if (!check || (number("until_broadcast") != 0 && check->broadcasts() > 0)) return;
  std::optional<Report> report;
  if (const auto ticket = check->count_step(number("model"), number("passes"))) {
    report = {check, number("model"), *ticket, std::string(call.text("manifest")),
              sketch_operands(call, operands)};
  }
  send_ready(std::move(report));
}

}  // namespace roundel::xla
