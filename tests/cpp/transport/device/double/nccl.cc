#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <list>
#include <optional>
#include <sstream>
#include <thread>
#include <utility>

#include "support/reference.h"
#include "transport/device/double/controls.h"
#include "transport/device/double/streams.h"

using namespace gpu_double;
using namespace std::chrono_literals;
using roundel::DType;
namespace reference = roundel::test;

namespace {

constexpr int kInvalidUsage = 5;
constexpr int kInProgress = 7;
constexpr int kFirstVersionForSeveral = 22700;
constexpr int kEverybody = -1;
enum Op : std::uint8_t { kSum, kProduct, kMax, kMin, kAverage };
constexpr std::array kTypes{DType::kInt8,    DType::kUint8,   DType::kInt32,   DType::kUint32,
                            DType::kInt64,   DType::kUint64,  DType::kFloat16, DType::kFloat32,
                            DType::kFloat64, DType::kBfloat16};

using UniqueId = std::array<char, 128>;

std::array<std::atomic<int>, kGpus> faults;
std::array<std::atomic<int>, kGpus> groups;

/// Never destroyed. Each message is a file, which its receiver removes.
struct Communicator {
  std::string prefix;
  int size = 0;
  int rank = 0;
  int device = 0;
  std::atomic<int> state = kInProgress;
  std::atomic<bool> aborted = false;
  /// Its groups that have been launched and have not ended.
  std::atomic<int> kernels = 0;
  std::atomic<bool> running = false;
  std::vector<int> sent;
  std::vector<int> received;

  [[nodiscard]] std::string file(int from, int to, int number) const {
    return prefix + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" +
           std::to_string(number);
  }

  void send(int to, const std::string& message) {
    const std::string path = file(rank, to, sent[to]++);
    std::ofstream(path + ".part") << message;
    std::filesystem::rename(path + ".part", path);
  }

  /// Like NCCL within a host, it waits for a dead peer until it is aborted.
  std::optional<std::string> receive(int from) {
    const std::string path = file(from, rank, received[from]++);
    for (; !std::filesystem::exists(path); std::this_thread::sleep_for(200us)) {
      if (aborted || faults.at(device) != 0) return std::nullopt;
    }
    std::ostringstream message;
    message << std::ifstream(path).rdbuf();
    std::filesystem::remove(path);
    return message.str();
  }
};

struct Communicators {
  static Communicators& get() {
    static auto* const kAll = new Communicators;
    return *kAll;
  }

  /// How many of a GPU's communicators are not aborted, and meet the condition.
  template <typename Condition>
  int count(int device, const Condition& condition) {
    const std::scoped_lock lock(mutex);
    return static_cast<int>(std::ranges::count_if(all, [&](const Communicator& each) {
      return each.device == device && !each.aborted && condition(each);
    }));
  }

  std::mutex mutex;
  std::list<Communicator> all;
};

int version() { return std::stoi(variable("GPU_DOUBLE_NCCL_VERSION", "22703")); }

/// One call. Every member that it concerns hears from every other, so that calls which do not fit
/// together are found out.
struct Call {
  std::string kind;
  const void* input = nullptr;
  void* output = nullptr;
  std::size_t count = 0;
  int type = 0;
  int op = kSum;
  int peer = kEverybody;

  [[nodiscard]] std::size_t bytes() const { return count * size_of(kTypes.at(type)); }
  [[nodiscard]] bool is_pairwise() const { return kind == "send" || kind == "receive"; }
  [[nodiscard]] std::string heading() const {
    return (is_pairwise() ? "pair" : kind + std::to_string(peer)) + " " + std::to_string(count) +
           " " + std::to_string(type) + " " + std::to_string(op) + ":";
  }

  [[nodiscard]] std::string data_for(int to, int self) const {
    if ((kind == "broadcast" && peer != self) || (kind == "reduce" && peer != to)) return "";
    const std::size_t skipped = kind == "reducescatter" ? to * bytes() : 0;
    return {reinterpret_cast<const char*>(on_host(input)) + skipped, bytes()};
  }
};

reference::Number fold(int op, reference::Number a, reference::Number b) {
  if (op == kMax) return std::max(a, b);
  if (op == kMin) return std::min(a, b);
  return op == kProduct ? a * b : a + b;
}

/// As NCCL does, it rounds after every step, and divides before it adds.
std::string reduce(const Call& call, const std::vector<std::string>& parts) {
  const DType dtype = kTypes.at(call.type);
  reference::Numbers total;
  for (const std::string& part : parts) {
    reference::Numbers values = reference::decode(dtype, part.data(), call.count);
    for (std::size_t index = 0; index < call.count; ++index) {
      reference::Number& value = values[index];
      if (call.op == kAverage) value = reference::represent(dtype, value / parts.size());
      if (!total.empty()) value = reference::represent(dtype, fold(call.op, total[index], value));
    }
    total = values;
  }
  const reference::Bytes bytes = reference::encode(dtype, total);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

bool complete(Communicator& communicator, const Call& call) {
  std::vector<std::string> parts;
  for (int from = 0; from < communicator.size; ++from) {
    if (call.kind == "send" || (call.kind == "receive" && from != call.peer)) continue;
    const std::optional<std::string> message = communicator.receive(from);
    if (!message) return false;
    if (!message->starts_with(call.heading())) misuse("the ranks' calls to NCCL differ");
    parts.push_back(message->substr(call.heading().size()));
  }
  std::string result;
  for (const std::string& part : parts) result += part;
  if (result.empty()) return true;
  if (call.kind.find("reduce") != std::string::npos) result = reduce(call, parts);
  // Some releases round the count down as they deal out the work of an average over one rank.
  if (call.op == kAverage && communicator.size == 1) result.resize(result.size() / 16 * 16);
  std::memcpy(on_host(call.output), result.data(), result.size());
  return true;
}

void exchange(Communicator& communicator, const std::vector<Call>& calls) {
  for (const Call& call : calls) {
    for (int to = 0; to < communicator.size && !communicator.aborted; ++to) {
      if (call.kind == "receive" || (call.kind == "send" && to != call.peer)) continue;
      communicator.send(to, call.heading() + call.data_for(to, communicator.rank));
    }
  }
  std::this_thread::sleep_for(3ms);
  for (const Call& call : calls) {
    if (!complete(communicator, call)) return;
  }
}

/// A kernel may hold the whole GPU until its peers' have run. So if the ranks start those of two
/// communicators in different orders, they wait for ever here too.
void run_group(Communicator& communicator, const std::vector<Call>& calls) {
  communicator.running = true;
  const auto is_running = [](const Communicator& each) { return each.running.load(); };
  if (Communicators::get().count(communicator.device, is_running) > 1) {
    misuse("the kernels of two communicators run in no order");
  }
  exchange(communicator, calls);
  communicator.running = false;
  --communicator.kernels;
}

/// Freeing a communicator's memory waits for all that the GPU has been given.
void free_memory(const Communicator& aborted) {
  const auto has_kernels = [](const Communicator& each) { return each.kernels > 0; };
  if (Communicators::get().count(aborted.device, has_kernels) > 0) {
    misuse("an abort waits for the kernel of another communicator");
  }
}

struct Group {
  bool open = false;
  Communicator* communicator = nullptr;
  Stream* stream = nullptr;
  std::vector<Call> calls;
  std::vector<Communicator*> aborted;
};
thread_local Group group;

int add(Call call, Communicator* communicator, void* stream) {
  if (!group.open) misuse("a call to NCCL is not in a group");
  if (communicator->aborted) misuse("a communicator is used after its end");
  if (communicator->state != 0) return kInvalidUsage;
  if (call.op == kAverage && !is_floating(kTypes.at(call.type))) misuse("integers are averaged");
  group.communicator = communicator;
  group.stream = &stream_of(stream);
  group.calls.push_back(std::move(call));
  return 0;
}

void meet(Communicator& communicator, const std::string& host) {
  const std::string own = host + " " + std::to_string(communicator.device);
  for (int to = 0; to < communicator.size; ++to) communicator.send(to, own);
  for (int from = 0; from < communicator.size; ++from) {
    const std::optional<std::string> theirs = communicator.receive(from);
    if (!theirs) return;
    if (from != communicator.rank && theirs == own) misuse("two ranks have one GPU");
  }
  communicator.state = 0;
}

}  // namespace

void gpu_double_break_nccl(int device, int result) { faults.at(device) = result; }
int gpu_double_groups(int device) { return groups.at(device); }
int gpu_double_communicators(int device) {
  return Communicators::get().count(device, [](const Communicator&) { return true; });
}

GPU_DOUBLE_API int ncclGetVersion(int* number) {
  *number = version();
  return 0;
}

GPU_DOUBLE_API const char* ncclGetErrorString(int /*result*/) {
  return "the double was told to fail";
}
GPU_DOUBLE_API const char* ncclGetLastError(Communicator* /*communicator*/) { return ""; }

GPU_DOUBLE_API int ncclGetUniqueId(UniqueId* id) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  const std::string name = "gpu-double-" + std::to_string(gettid()) + "-" + std::to_string(now);
  *id = {};
  name.copy(id->data(), id->size() - 1);
  return 0;
}

GPU_DOUBLE_API int ncclCommInitRankConfig(Communicator** handle, int size, UniqueId id, int rank,
                                          const void* /*settings*/) {
  if (version() < kFirstVersionForSeveral && gpu_double_communicators(current_device()) > 0) {
    misuse("this version crashes with two communicators in the non-blocking mode");
  }
  const std::scoped_lock lock(Communicators::get().mutex);
  Communicator& communicator = Communicators::get().all.emplace_back();
  communicator.prefix = std::filesystem::temp_directory_path() / id.data();
  communicator.size = size;
  communicator.rank = rank;
  communicator.device = stream_of(nullptr).device;
  communicator.sent.resize(size);
  communicator.received.resize(size);
  *handle = &communicator;
  const std::string host = variable("NCCL_HOSTID", std::to_string(machine()));
  std::thread(meet, std::ref(communicator), host).detach();
  return kInProgress;
}

GPU_DOUBLE_API int ncclCommGetAsyncError(Communicator* communicator, int* state) {
  const int fault = faults.at(communicator->device);
  *state = fault != 0 ? fault : communicator->state.load();
  return 0;
}

GPU_DOUBLE_API int ncclCommFinalize(Communicator* /*communicator*/) { return 0; }

GPU_DOUBLE_API int ncclCommAbort(Communicator* communicator) {
  if (communicator->aborted.exchange(true)) misuse("a communicator is aborted twice");
  if (group.open) {
    group.aborted.push_back(communicator);
  } else {
    free_memory(*communicator);
  }
  return 0;
}

GPU_DOUBLE_API int ncclGroupStart() {
  group = {.open = true, .calls = {}, .aborted = {}};
  return 0;
}

// As in NCCL's non-blocking mode, the work reaches the stream some time after this has returned.
GPU_DOUBLE_API int ncclGroupEnd() {
  const Group ended = std::exchange(group, {});
  for (const Communicator* each : ended.aborted) free_memory(*each);
  if (ended.calls.empty()) return 0;
  ++ended.communicator->kernels;
  ++groups.at(ended.communicator->device);
  ended.communicator->state = kInProgress;
  std::thread([ended] {
    std::this_thread::sleep_for(1ms);
    ended.stream->queue([ended] { run_group(*ended.communicator, ended.calls); });
    ended.communicator->state = 0;
  }).detach();
  return kInProgress;
}

GPU_DOUBLE_API int ncclAllReduce(const void* input, void* output, std::size_t count, int type,
                                 int op, Communicator* communicator, void* stream) {
  return add({"allreduce", input, output, count, type, op}, communicator, stream);
}

GPU_DOUBLE_API int ncclReduceScatter(const void* input, void* output, std::size_t count, int type,
                                     int op, Communicator* communicator, void* stream) {
  return add({"reducescatter", input, output, count, type, op}, communicator, stream);
}

GPU_DOUBLE_API int ncclReduce(const void* input, void* output, std::size_t count, int type, int op,
                              int root, Communicator* communicator, void* stream) {
  return add({"reduce", input, output, count, type, op, root}, communicator, stream);
}

GPU_DOUBLE_API int ncclAllGather(const void* input, void* output, std::size_t count, int type,
                                 Communicator* communicator, void* stream) {
  return add({"allgather", input, output, count, type}, communicator, stream);
}

GPU_DOUBLE_API int ncclBroadcast(const void* input, void* output, std::size_t count, int type,
                                 int root, Communicator* communicator, void* stream) {
  return add({"broadcast", input, output, count, type, kSum, root}, communicator, stream);
}

GPU_DOUBLE_API int ncclSend(const void* input, std::size_t count, int type, int peer,
                            Communicator* communicator, void* stream) {
  return add({"send", input, nullptr, count, type, kSum, peer}, communicator, stream);
}

GPU_DOUBLE_API int ncclRecv(void* output, std::size_t count, int type, int peer,
                            Communicator* communicator, void* stream) {
  return add({"receive", nullptr, output, count, type, kSum, peer}, communicator, stream);
}
