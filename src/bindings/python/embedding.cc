#include "bindings/python/embedding.h"

#include <algorithm>
#include <array>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/embedding_batch.h"
#include "bindings/python/gil.h"
#include "embedding/random.h"
#include "embedding/row_kernels.h"
#include "embedding/transfer.h"
#include "roundel/errors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

using embedding::Buffer;
using embedding::Plan;
using embedding::Shard;

template <typename T>
using Given = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
using Ids = Given<std::int64_t>;

template <typename T>
std::span<const T> view(const Given<T>& array) {
  return {array.data(), array.size()};
}

/// A NumPy array of one axis, which takes the memory over.
template <typename Values>
nb::object to_numpy(Values values) {
  auto owned = std::make_unique<Values>(std::move(values));
  const nb::capsule owner(owned.get(),
                          [](void* held) noexcept { delete static_cast<Values*>(held); });
  Values& held = *owned.release();
  using Element = std::remove_pointer_t<decltype(held.data())>;
  return nb::cast(nb::ndarray<nb::numpy, Element>(held.data(), {held.size()}, owner));
}

template <typename Work>
auto without_gil(Work work) {
  const ReleasedGil released;
  return work();
}

Plan make_plan(const std::vector<std::pair<std::size_t, std::size_t>>& shapes, std::size_t ranks,
               std::string_view strategy, std::vector<std::size_t> input_table_map,
               std::size_t column_slice_threshold, std::size_t row_slice_threshold,
               std::size_t data_parallel_threshold, std::optional<std::size_t> resident_budget) {
  std::vector<embedding::TableShape> tables;
  tables.reserve(shapes.size());
  for (const auto& [rows, width] : shapes) tables.push_back({.rows = rows, .width = width});
  return embedding::make_plan(std::move(tables), ranks,
                              {.strategy = embedding::parse_strategy(strategy),
                               .column_slice_threshold = column_slice_threshold,
                               .row_slice_threshold = row_slice_threshold,
                               .data_parallel_threshold = data_parallel_threshold,
                               .resident_budget = resident_budget,
                               .input_table_map = std::move(input_table_map)});
}

nb::list shards_of(const Plan& plan, std::size_t rank) {
  nb::list shards;
  for (const Shard& each : plan.ranks.at(rank).shards) {
    shards.append(nb::make_tuple(each.table, each.first_row, each.rows, each.first_column,
                                 each.columns, each.offloaded,
                                 plan.layouts[each.table] == embedding::Layout::kReplicated));
  }
  return shards;
}

nb::list inputs_of(const Plan& plan, std::size_t rank) {
  nb::list inputs;
  for (const embedding::Lookup& lookup : plan.ranks.at(rank).lookups) inputs.append(lookup.input);
  return inputs;
}

nb::tuple route_arrays(const Group& group, const Plan& plan,
                       const std::vector<std::optional<std::pair<Ids, Ids>>>& inputs,
                       bool data_parallel, std::int64_t fingerprint) {
  std::vector<std::optional<GivenBags>> given(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const auto& input = inputs[i]) {
      given[i] = GivenBags{.ids = view(input->first), .offsets = view(input->second)};
    }
  }
  Routed routed =
      without_gil([&] { return route(group, plan, given, data_parallel, fingerprint); });
  nb::list tables;
  for (ShardBags& each : routed.tables) {
    tables.append(nb::make_tuple(to_numpy(std::move(each.rows)), to_numpy(std::move(each.offsets)),
                                 to_numpy(std::move(each.sizes))));
  }
  return nb::make_tuple(to_numpy(std::move(routed.counts)), tables);
}

/// Each summary lists the fields of a BagSummary.
nb::tuple count_summaries(const Group& group, const Plan& plan,
                          const std::vector<std::optional<std::array<std::int64_t, 5>>>& inputs,
                          bool data_parallel, std::int64_t fingerprint) {
  std::vector<std::optional<BagSummary>> given(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const auto& input = inputs[i]) {
      const auto [bags, ids, lowest, highest, is_valid] = *input;
      given[i] = BagSummary{bags, ids, lowest, highest, is_valid != 0};
    }
  }
  BatchCounts counts =
      without_gil([&] { return count_batch(group, plan, given, data_parallel, fingerprint); });
  return nb::make_tuple(to_numpy(std::move(counts.bags)), to_numpy(std::move(counts.ids)));
}

/// Fills `rows` with what `source(first, count)` returns. Called without the GIL.
void fetch(const nb::callable& source, std::size_t first, std::span<float> rows) {
  const nb::gil_scoped_acquire gil;
  const auto values = nb::cast<Given<float>>(source(first, rows.size()));
  if (values.size() != rows.size()) throw UsageError("a table is not of its planned shape");
  std::ranges::copy(view(values), rows.begin());
}

nb::object gather(const Group& group, const Plan& plan, std::size_t table,
                  const nb::callable& load) {
  Buffer whole(group.rank() == 0 ? plan.tables.at(table).size() : 0);
  float* next = whole.data();
  without_gil([&] {
    embedding::gather_table(
        {.group = group, .plan = plan, .table = table},
        [&](std::size_t first, std::span<float> rows) { fetch(load, first, rows); },
        [&](std::span<float> rows) { next = std::ranges::copy(rows, next).out; });
  });
  return to_numpy(std::move(whole));
}

void scatter(const Group& group, const Plan& plan, std::size_t table, std::size_t chunk,
             const nb::callable& produce, const nb::callable& store) {
  const std::size_t width = plan.tables.at(table).width;
  std::size_t next_row = 0;
  const ReleasedGil released;
  embedding::scatter_table(
      {.group = group,
       .plan = plan,
       .table = table,
       .chunk_floats = std::clamp<std::size_t>(chunk, 1, embedding::kChunkFloats)},
      [&](std::span<float> rows) {
        fetch(produce, std::exchange(next_row, next_row + rows.size() / width), rows);
      },
      [&](std::size_t first, std::span<float> rows) {
        const nb::gil_scoped_acquire gil;
        store(first, to_numpy(std::vector(rows.begin(), rows.end())));
      });
}

nb::object draw(std::uint64_t seed, std::size_t table, std::size_t first_row, std::size_t rows,
                std::size_t first_column, std::size_t columns) {
  const Shard part{
      .first_row = first_row, .rows = rows, .first_column = first_column, .columns = columns};
  Buffer values(part.size());
  embedding::randomize({.data = values.data(), .shard = part}, 0, rows,
                       embedding::random_bits(seed, table), 1);
  return to_numpy(std::move(values));
}

/// Numbers keys from 1, in order of first appearance, until it is full. The GIL guards it.
class Vocabulary {
 public:
  explicit Vocabulary(std::size_t capacity) : capacity_(capacity) {}

  nb::object look_up(const Ids& keys) {
    std::vector<std::int64_t> indices(keys.size());
    std::ranges::transform(view(keys), indices.begin(),
                           [this](std::int64_t key) { return index_of(key); });
    return to_numpy(std::move(indices));
  }
  /// The keys that `look_up` would add, in its order.
  [[nodiscard]] nb::object unseen(const Ids& keys) const {
    std::vector<std::int64_t> found;
    std::unordered_set<std::int64_t> listed;
    for (const std::int64_t key : view(keys)) {
      if (keys_.size() + found.size() == capacity_) break;
      if (!indices_.contains(key) && listed.insert(key).second) found.push_back(key);
    }
    return to_numpy(std::move(found));
  }
  [[nodiscard]] nb::object keys() const { return to_numpy(keys_); }

 private:
  std::int64_t index_of(std::int64_t key) {
    if (const auto known = indices_.find(key); known != indices_.end()) return known->second;
    if (keys_.size() == capacity_) return 0;
    keys_.push_back(key);
    return indices_[key] = std::ssize(keys_);
  }

  std::size_t capacity_;
  std::vector<std::int64_t> keys_;
  std::unordered_map<std::int64_t, std::int64_t> indices_;
};

}  // namespace

void bind_embedding(nb::module_& module) {
  nb::class_<Plan>(module, "EmbeddingPlan")
      .def(nb::new_(&make_plan), "shapes"_a, "ranks"_a, "strategy"_a, "input_table_map"_a,
           "column_slice_threshold"_a, "row_slice_threshold"_a, "data_parallel_threshold"_a,
           "resident_budget"_a.none())
      .def("shards_of", &shards_of)
      .def("inputs_of", &inputs_of);

  module.def("route_ids", &route_arrays);
  module.def("count_batch", &count_summaries);
  module.def("decline_route", &decline_route);
  module.def("send_outputs", [](const Group& group, const Plan& plan, const Ids& counts,
                                const Given<float>& pooled) {
    return to_numpy(
        without_gil([&] { return send_outputs(group, plan, view(counts), view(pooled)); }));
  });
  module.def("return_gradients", [](const Group& group, const Plan& plan, const Ids& counts,
                                    const Given<float>& gradients, float scale) {
    return to_numpy(without_gil(
        [&] { return return_gradients(group, plan, view(counts), view(gradients), scale); }));
  });
  module.def("gather_table", &gather);
  module.def("scatter_table", &scatter);
  module.def("draw_rows", &draw);

  nb::class_<Vocabulary>(module, "Vocabulary")
      .def(nb::init<std::size_t>())
      .def("look_up", &Vocabulary::look_up)
      .def("unseen", &Vocabulary::unseen)
      .def("keys", &Vocabulary::keys);
}

}  // namespace roundel::python
