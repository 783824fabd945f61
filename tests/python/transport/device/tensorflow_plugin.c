/* A TensorFlow PluggableDevice of the type FAKE, with no kernels but those that TensorFlow gives
 * every device. The host cannot dereference its addresses.
 *
 * With ON_THE_DOUBLE its type is GPU, and what is copied to it arrives late, in a stream of the
 * double's, as if a kernel were still writing it. */

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

typedef const SP_Device* Device;
typedef const SP_Platform* Platform;
typedef SP_DeviceMemoryBase Memory;

static void* flip(const void* address) { return (void*)((uintptr_t)address ^ (1ULL << 54)); }

#ifdef ON_THE_DOUBLE
#define DEVICE_TYPE "GPU"
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxPushCurrent_v2(void*);
int cuCtxPopCurrent_v2(void**);
int cuStreamCreateWithPriority(void**, unsigned, int);
int cuStreamSynchronize(void*);
int cuMemcpyHtoDAsync_v2(void*, const void*, size_t, void*);

static void* own_stream;
static void* context;

#define ON_GPU(call)              \
  do {                            \
    void* popped;                 \
    cuCtxPushCurrent_v2(context); \
    call;                         \
    cuCtxPopCurrent_v2(&popped);  \
  } while (0)

__attribute__((constructor)) static void start(void) {
  cuDevicePrimaryCtxRetain(&context, 0);
  ON_GPU(cuStreamCreateWithPriority(&own_stream, 1, 0));
}
static void catch_up(void) { ON_GPU(cuStreamSynchronize(own_stream)); }
static void write_to(void* to, const void* from, size_t size) {
  ON_GPU(cuMemcpyHtoDAsync_v2(to, from, size, own_stream));
}
#else
#define DEVICE_TYPE "FAKE"
static void catch_up(void) {}
static void write_to(void* to, const void* from, size_t size) { memcpy(flip(to), from, size); }
#endif

/* For every callback that has nothing to do, all work being done at once. */
static void nothing(void) {}

static void* host_allocate(Device device, uint64_t size) {
  return aligned_alloc(256, (size | 255) + 1);
}
static void host_free(Device device, void* memory) { free(memory); }

static void allocate(Device device, uint64_t size, int64_t space, Memory* memory) {
  memory->struct_size = SP_DEVICE_MEMORY_BASE_STRUCT_SIZE;
  memory->opaque = flip(host_allocate(device, size));
  memory->size = size;
}

static void deallocate(Device device, Memory* memory) {
  catch_up();
  if (memory->opaque != NULL) free(flip(memory->opaque));
}

static TF_Bool no_statistics(Device device, SP_AllocatorStats* statistics) { return false; }

static TF_Bool memory_usage(Device device, int64_t* available, int64_t* total) {
  *available = *total = 1LL << 30;
  return true;
}

static void create_stream(Device device, SP_Stream* stream, TF_Status* status) {
  *stream = malloc(1);
}
static void create_event(Device device, SP_Event* event, TF_Status* status) { *event = malloc(1); }
static SE_EventStatus event_status(Device device, SP_Event event) { return SE_EVENT_COMPLETE; }

static void download(Device device, void* to, const Memory* from, uint64_t size,
                     TF_Status* status) {
  catch_up();
  memcpy(to, flip(from->opaque), size);
}

static void upload(Device device, Memory* to, const void* from, uint64_t size, TF_Status* status) {
  write_to(to->opaque, from, size);
}

static void copy(Device device, Memory* to, const Memory* from, uint64_t size, TF_Status* status) {
  catch_up();
  memcpy(flip(to->opaque), flip(from->opaque), size);
}

static void queue_download(Device device, SP_Stream stream, void* to, const Memory* from,
                           uint64_t size, TF_Status* status) {
  download(device, to, from, size, status);
}

static void queue_upload(Device device, SP_Stream stream, Memory* to, const void* from,
                         uint64_t size, TF_Status* status) {
  upload(device, to, from, size, status);
}

static void queue_copy(Device device, SP_Stream stream, Memory* to, const Memory* from,
                       uint64_t size, TF_Status* status) {
  copy(device, to, from, size, status);
}

static TF_Bool call_back(Device device, SP_Stream stream, SE_StatusCallbackFn function,
                         void* argument) {
  TF_Status* status = TF_NewStatus();
  function(argument, status);
  TF_DeleteStatus(status);
  return true;
}

static void create_executor(Platform platform, SE_CreateStreamExecutorParams* parameters,
                            TF_Status* status) {
  void* const idle = nothing;
  *parameters->stream_executor = (SP_StreamExecutor){
      .struct_size = SP_STREAMEXECUTOR_STRUCT_SIZE,
      .allocate = allocate,
      .deallocate = deallocate,
      .host_memory_allocate = host_allocate,
      .host_memory_deallocate = host_free,
      .get_allocator_stats = no_statistics,
      .device_memory_usage = memory_usage,
      .create_stream = create_stream,
      .destroy_stream = idle,
      .create_stream_dependency = idle,
      .get_stream_status = idle,
      .create_event = create_event,
      .destroy_event = idle,
      .get_event_status = event_status,
      .record_event = idle,
      .wait_for_event = idle,
      .create_timer = idle,
      .destroy_timer = idle,
      .start_timer = idle,
      .stop_timer = idle,
      .memcpy_dtoh = queue_download,
      .memcpy_htod = queue_upload,
      .memcpy_dtod = queue_copy,
      .sync_memcpy_dtoh = download,
      .sync_memcpy_htod = upload,
      .sync_memcpy_dtod = copy,
      .block_host_for_event = idle,
      .block_host_until_done = idle,
      .synchronize_all_activity = idle,
      .mem_zero = (void*)abort,
      .memset = (void*)abort,
      .memset32 = (void*)abort,
      .host_callback = call_back,
  };
}

static void count_devices(Platform platform, int* count, TF_Status* status) { *count = 1; }

static void create_device(Platform platform, SE_CreateDeviceParams* parameters, TF_Status* status) {
  parameters->device->struct_size = SP_DEVICE_STRUCT_SIZE;
  parameters->device->ordinal = parameters->ordinal;
}

static void create_timer_functions(Platform platform, SP_TimerFns* functions, TF_Status* status) {
  functions->nanoseconds = (void*)abort;
}

void SE_InitPlugin(SE_PlatformRegistrationParams* parameters, TF_Status* status) {
  void* const idle = nothing;
  *parameters->platform = (SP_Platform){
      .struct_size = SP_PLATFORM_STRUCT_SIZE, .name = "FAKE_PLATFORM", .type = DEVICE_TYPE};
  *parameters->platform_fns = (SP_PlatformFns){
      .struct_size = SP_PLATFORM_FNS_STRUCT_SIZE,
      .get_device_count = count_devices,
      .create_device = create_device,
      .destroy_device = idle,
      .create_device_fns = idle,
      .destroy_device_fns = idle,
      .create_stream_executor = create_executor,
      .destroy_stream_executor = idle,
      .create_timer_fns = create_timer_functions,
      .destroy_timer_fns = idle,
  };
  parameters->destroy_platform = idle;
  parameters->destroy_platform_fns = idle;
}
