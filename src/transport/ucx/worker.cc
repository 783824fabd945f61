#include "transport/ucx/worker.h"

#include <ucs/debug/log_def.h>

#include <array>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <mutex>
#include <utility>

#include <fmt/core.h>

#include "roundel/errors.h"
#include "transport/encoding.h"

namespace roundel::ucx {
namespace {

/// Keeps what UCX logs on this thread off the program's standard output, since it takes a peer's
/// exit for an error. Whoever else uses UCX in this process is left alone.
class CaughtLog {
 public:
  explicit CaughtLog(bool verbose) : verbose_(verbose), outer_(std::exchange(current, this)) {}
  CaughtLog(const CaughtLog&) = delete;
  CaughtLog& operator=(const CaughtLog&) = delete;
  ~CaughtLog() { current = outer_; }

  static void install() {
    static std::once_flag once;
    std::call_once(once, ucs_log_push_handler, handle);
  }

  [[nodiscard]] std::string explain(ucs_status_t status) const {
    return first_.empty() ? ucs_status_string(status) : first_;
  }
  void check(ucs_status_t status) const {
    if (status != UCS_OK) throw Error(fmt::format("UCX cannot start: {}", explain(status)));
  }

 private:
  static ucs_log_func_rc_t handle(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                  ucs_log_level_t level,
                                  const ucs_log_component_config_t* /*component*/,
                                  const char* format, va_list arguments) {
    if (current == nullptr || level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
    if (level <= UCS_LOG_LEVEL_WARN && current->first_.empty()) {
      std::array<char, 512> text{};
      std::vsnprintf(text.data(), text.size(), format, arguments);
      current->first_ = text.data();
    }
    return current->verbose_ ? UCS_LOG_FUNC_RC_CONTINUE : UCS_LOG_FUNC_RC_STOP;
  }

  static inline thread_local CaughtLog* current = nullptr;
  bool verbose_;
  CaughtLog* outer_;
  std::string first_;
};

ucp_context_h make_context(const CaughtLog& log) {
  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_TAG_SENDER_MASK;
  parameters.features = UCP_FEATURE_TAG;
  parameters.tag_sender_mask = Worker::kSenderBits;
  ucp_context_h context = nullptr;
  log.check(ucp_init(&parameters, nullptr, &context));
  return context;
}

}  // namespace

Request::Request(ucs_status_ptr_t begun) : immediate_(UCS_PTR_STATUS(begun)) {
  if (UCS_PTR_IS_PTR(begun)) handle_.reset(begun);
}

ucs_status_t Request::status() const {
  return handle_ ? ucp_request_check_status(handle_.get()) : immediate_;
}

Worker::Worker(bool verbose) : verbose_(verbose) {
  CaughtLog::install();
  const CaughtLog log(verbose_);
  const SocketAddresses others = own_listeners();
  context_.reset(make_context(log));

  ucp_worker_params_t parameters{};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  parameters.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  log.check(ucp_worker_create(context_.get(), &parameters, &worker));
  worker_.reset(worker);

  ucp_address_t* address = nullptr;
  std::size_t bytes = 0;
  log.check(ucp_worker_get_address(worker, &address, &bytes));
  put_text(address_, {reinterpret_cast<const char*>(address), bytes});
  ucp_worker_release_address(worker, address);
  for (const std::string& listener : own_listeners()) {
    if (!others.contains(listener)) put_text(address_, listener);
  }
}

Worker::~Worker() {
  const CaughtLog log(verbose_);
  worker_.reset();
  context_.reset();
}

void Worker::introduce(const std::vector<std::string>& addresses) {
  SocketAddresses listeners;
  for (const std::string& address : addresses) {
    Reader reader(address);
    peers_.emplace_back().address = reader.text();
    while (!reader.rest().empty()) listeners.emplace(reader.text());
  }
  private_sockets_.emplace(std::move(listeners));
}

void Worker::connect(Peer& peer) {
  const CaughtLog log(verbose_);
  ucp_ep_params_t parameters{};
  parameters.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER;
  parameters.address = reinterpret_cast<const ucp_address_t*>(peer.address.data());
  parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  parameters.err_handler.arg = &peer;
  parameters.err_handler.cb = [](void* broken, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Peer*>(broken)->fault = ucs_status_string(status);
  };
  const ucs_status_t status = ucp_ep_create(worker_.get(), &parameters, &peer.endpoint);
  if (status == UCS_OK) return;
  peer.endpoint = nullptr;
  peer.fault = log.explain(status);
}

Request Worker::send(int rank, ucp_tag_t tag, std::span<const std::byte> bytes,
                     PointToPoint::Finish finish) {
  Peer& peer = peers_[rank];
  if (peer.endpoint == nullptr && peer.fault.empty()) connect(peer);
  if (!peer.fault.empty()) return Request(UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED));
  const CaughtLog log(verbose_);
  const ucp_request_param_t parameters{};
  const auto begin =
      finish == PointToPoint::Finish::kWhenMet ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx;
  return Request(begin(peer.endpoint, bytes.data(), bytes.size(), tag, &parameters));
}

Request Worker::receive(ucp_tag_t tag, ucp_tag_t mask, std::span<std::byte> bytes) {
  const CaughtLog log(verbose_);
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL;  // Or there would be no envelope.
  return Request(
      ucp_tag_recv_nbx(worker_.get(), bytes.data(), bytes.size(), tag, mask, &parameters));
}

ucp_tag_recv_info_t Worker::envelope(const Request& receive) {
  ucp_tag_recv_info_t found{};
  ucp_tag_recv_request_test(receive.handle_.get(), &found);
  return found;
}

void Worker::cancel(const Request& receive) {
  if (receive.status() == UCS_INPROGRESS) ucp_request_cancel(worker_.get(), receive.handle_.get());
}

bool Worker::progress() {
  const CaughtLog log(verbose_);
  return ucp_worker_progress(worker_.get()) != 0;
}

void Worker::disconnect() {
  const CaughtLog log(verbose_);
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  parameters.flags = UCP_EP_CLOSE_FLAG_FORCE;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  for (Peer& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    const Request closing(ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &parameters));
    while (closing.status() == UCS_INPROGRESS && std::chrono::steady_clock::now() < deadline) {
      progress();
    }
  }
}

}  // namespace roundel::ucx
