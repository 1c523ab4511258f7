/* Makes the profiler calls that NCCL makes for one rank of a small all-reduce over a ring of nodes.
 * The sequence is modelled on NCCL's source, like that in tests/top/profiler/model.rs.
 *
 * Usage: events LIBRARY OPERATION_COUNT NODE_COUNT */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "nccl_profiler.h"

static const ncclProfiler_v5_t *profiler;
static void *context;
static int event_mask;

static void *start_event(int type, void *parent, ncclProfilerEventFields_t fields) {
  ncclProfilerEventDescr_v5_t descriptor = {type, parent, 0, fields};
  void *event = NULL;
  if (type & (event_mask | ncclProfileGroup | ncclProfileGroupApi))
    profiler->startEvent(context, &event, &descriptor);
  return event;
}

static void stop_event(void *event) {
  if (event) profiler->stopEvent(event);
}

static void record_state(void *event, int state) {
  ncclProfilerEventStateArgs_t arguments = {2};
  if (event) profiler->recordEventState(event, state, &arguments);
}

static void *launch_collective(void) {
  ncclProfilerEventFields_t no_fields = {0};
  ncclProfilerEventFields_t call_fields = {.collApi = {"AllReduce", 2, "ncclFloat32"}};
  ncclProfilerEventFields_t task_fields = {
      .coll = {.func = "AllReduce", .count = 2, .datatype = "ncclFloat32", .algo = "RING"}};
  void *call = start_event(ncclProfileCollApi, start_event(ncclProfileGroupApi, NULL, no_fields),
                           call_fields);
  stop_event(call);
  start_event(ncclProfileGroup, NULL, no_fields);
  void *task = start_event(ncclProfileColl, call, task_fields);
  stop_event(task);
  return task;
}

static void run_proxy_ops(void *task, int pid, int step_count) {
  void *proxy_ops[2];
  for (int is_send = 0; is_send < 2; is_send++) {
    ncclProfilerEventFields_t fields = {.proxyOp = {.pid = pid, .peer = 1, .isSend = is_send}};
    proxy_ops[is_send] = start_event(ncclProfileProxyOp, task, fields);
  }
  for (int is_send = 0; is_send < 2; is_send++) {
    record_state(proxy_ops[is_send], ncclProfilerProxyOpInProgress_v4);
    for (int index = 0; index < step_count; index++) {
      ncclProfilerEventFields_t fields = {.proxyStep = {index}};
      void *step = start_event(ncclProfileProxyStep, proxy_ops[is_send], fields);
      record_state(step, ncclProfilerProxyStepSendGPUWait);
      record_state(step, ncclProfilerProxyStepSendPeerWait_v4);
      record_state(step, ncclProfilerProxyStepSendWait);
      stop_event(step);
    }
    stop_event(proxy_ops[is_send]);
  }
}

int main(int argument_count, char **arguments) {
  void *library = argument_count == 4 ? dlopen(arguments[1], RTLD_NOW) : NULL;
  if (!library || !(profiler = dlsym(library, "ncclProfiler_v5"))) return 1;
  int operation_count = atoi(arguments[2]), node_count = atoi(arguments[3]), pid = getpid();
  if (profiler->init(&context, 1, &event_mask, NULL, node_count, 4, 0, NULL) || !context) return 1;
  for (int index = 0; index < operation_count; index++) {
    void *task = launch_collective();
    if (node_count > 1) run_proxy_ops(task, pid, 2 * (node_count - 1));
    void *kernel =
        start_event(ncclProfileKernelCh, task, (ncclProfilerEventFields_t){.kernelCh = {0, 1}});
    record_state(kernel, ncclProfilerKernelChStop);
    stop_event(kernel);
  }
  return 0;
}
