/* A plugin that forwards every call to $RECORD_PLUGIN, and traces to $RECORD_FILE NCCL's calls
 * at both ends of the first connection that it uses. All ranks must be threads of one process.
 * pattern.rs documents the tokens. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nccl_net.h"

ncclNet_v11_t ncclNetPlugin_v11;
static ncclNet_v11_t inner_net;
static FILE *trace_file;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct Connection {
  char handle[NCCL_NET_HANDLE_MAXSIZE];
  void *listener, *send_comm, *recv_comm;
} connections[4096], *traced_connection;
static int connection_count;

enum { SENDER, RECEIVER };

/* NCCL tests only the oldest request of a comm. */
static struct RequestQueue {
  void *requests[NCCL_NET_MAX_REQUESTS];
  unsigned posted_count, done_count, is_pending_traced;
  const char *done_token, *pending_token;
} queues[] = {[SENDER] = {.done_token = "send_done", .pending_token = "send_pending"},
              [RECEIVER] = {.done_token = "recv_done", .pending_token = "recv_pending"}};

/* Holding the lock across a call keeps the trace in causal order. */
#define RETURN_LOCKED(call, hook)                                                                 \
  pthread_mutex_lock(&lock);                                                                      \
  ncclResult_t status = (call);                                                                   \
  hook;                                                                                           \
  pthread_mutex_unlock(&lock);                                                                    \
  return status
#define FOR_EACH_MATCH(condition)                                                                 \
  for (struct Connection *entry = connections; entry < connections + connection_count; entry++)   \
    if (condition)

static void trace_post(struct RequestQueue *queue, void *request, const char *token, size_t size) {
  if (!request) return;
  queue->requests[queue->posted_count++ % NCCL_NET_MAX_REQUESTS] = request;
  queue->is_pending_traced = 0;
  fprintf(trace_file, "%s:%zu\n", token, size);
}

static void trace_test(void *request, int is_done) {
  for (struct RequestQueue *queue = queues; queue < queues + 2; queue++) {
    void *oldest_request = queue->requests[queue->done_count % NCCL_NET_MAX_REQUESTS];
    if (queue->done_count == queue->posted_count || oldest_request != request) continue;
    if (is_done || !queue->is_pending_traced)
      fprintf(trace_file, "%s\n", is_done ? queue->done_token : queue->pending_token);
    queue->done_count += is_done;
    queue->is_pending_traced = !is_done;
  }
}

static ncclResult_t on_listen(void *context, int device, void *handle, void **listener) {
  RETURN_LOCKED(inner_net.listen(context, device, handle, listener), {
    memcpy(connections[connection_count].handle, handle, NCCL_NET_HANDLE_MAXSIZE);
    connections[connection_count++].listener = *listener;
  });
}

static ncclResult_t on_connect(void *context, int device, void *handle, void **comm,
                               void **device_handle) {
  RETURN_LOCKED(inner_net.connect(context, device, handle, comm, device_handle),
                FOR_EACH_MATCH(!memcmp(entry->handle, handle, NCCL_NET_HANDLE_MAXSIZE))
                    entry->send_comm = *comm);
}

static ncclResult_t on_accept(void *listener, void **comm, void **device_handle) {
  RETURN_LOCKED(inner_net.accept(listener, comm, device_handle),
                FOR_EACH_MATCH(entry->listener == listener) entry->recv_comm = *comm);
}

static ncclResult_t on_isend(void *comm, void *buffer, size_t size, int tag, void *mr_handle,
                             void *profiler_handle, void **request) {
  RETURN_LOCKED(inner_net.isend(comm, buffer, size, tag, mr_handle, profiler_handle, request),
                if (traced_connection && comm == traced_connection->send_comm)
                    trace_post(&queues[SENDER], *request, "isend", size));
}

static ncclResult_t on_irecv(void *comm, int recv_count, void **buffers, size_t *sizes, int *tags,
                             void **mr_handles, void **profiler_handles, void **request) {
  const char *token =
      *request == (void *)NCCL_NET_OPTIONAL_RECV_COMPLETION ? "irecv_optional" : "irecv";
  RETURN_LOCKED(inner_net.irecv(comm, recv_count, buffers, sizes, tags, mr_handles, profiler_handles,
                                request), {
    FOR_EACH_MATCH(!traced_connection && entry->recv_comm == comm) traced_connection = entry;
    if (comm == traced_connection->recv_comm)
      trace_post(&queues[RECEIVER], *request, token, sizes[0]);
  });
}

static ncclResult_t on_test(void *request, int *is_done, int *sizes) {
  RETURN_LOCKED(inner_net.test(request, is_done, sizes), trace_test(request, *is_done));
}

__attribute__((constructor)) static void load_inner_plugin(void) {
  void *library = dlopen(getenv("RECORD_PLUGIN"), RTLD_NOW);
  trace_file = fopen(getenv("RECORD_FILE"), "w");
  if (!library || !trace_file) abort();
  setlinebuf(trace_file);
  ncclNetPlugin_v11 = inner_net = *(ncclNet_v11_t *)dlsym(library, "ncclNetPlugin_v11");
  ncclNetPlugin_v11.listen = on_listen;
  ncclNetPlugin_v11.connect = on_connect;
  ncclNetPlugin_v11.accept = on_accept;
  ncclNetPlugin_v11.isend = on_isend;
  ncclNetPlugin_v11.irecv = on_irecv;
  ncclNetPlugin_v11.test = on_test;
}
