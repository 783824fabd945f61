#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "roundel/request.h"
#include "transport/encoding.h"

namespace roundel::watch {

/// One finished operation of one rank, for the timeline. Its texts view somebody else's memory.
struct Event {
  Collective collective = Collective::kAllreduce;
  bool adasum = false;
  int set = 0;
  std::string_view name{};
  /// Nanoseconds since 1970.
  std::int64_t submitted = 0;
  std::int64_t agreed = 0;
  std::int64_t ended = 0;
  std::size_t tensors = 0;
  std::size_t bytes = 0;
  /// Of the first tensor.
  DType dtype = DType::kFloat32;
  Shape shape{};
  std::string_view error{};
};

inline void put_event(std::string& events, const Event& event) {
  constexpr std::size_t kMaxTextBytes = 300;
  put_number(events, event.collective);
  put_number(events, event.adasum);
  put_number(events, event.set);
  put_text(events, event.name.substr(0, kMaxTextBytes));
  put_number(events, event.submitted);
  put_number(events, event.agreed - event.submitted);
  put_number(events, event.ended - event.agreed);
  put_number(events, event.tensors);
  put_number(events, event.bytes);
  put_number(events, event.dtype);
  put_number(events, event.shape.size());
  for (const std::int64_t length : event.shape) put_number(events, length);
  put_text(events, event.error.substr(0, kMaxTextBytes));
}

inline Event read_event(Reader& events) {
  Event event;
  event.collective = events.number<Collective>();
  event.adasum = events.number() != 0;
  event.set = events.number<int>();
  event.name = events.text();
  event.submitted = events.number<std::int64_t>();
  event.agreed = event.submitted + events.number<std::int64_t>();
  event.ended = event.agreed + events.number<std::int64_t>();
  event.tensors = events.number();
  event.bytes = events.number();
  event.dtype = events.number<DType>();
  event.shape.resize(events.number());
  for (std::int64_t& length : event.shape) length = events.number<std::int64_t>();
  event.error = events.text();
  return event;
}

}  // namespace roundel::watch
