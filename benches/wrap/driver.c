// Posts and completes host-memory messages on a plugin's v12 table, eight at a time as NCCL does.
// usage: driver LIBRARY MESSAGE_COUNT. Prints the CPU time for each send and each receive.
#include <dlfcn.h>
#include <nccl_net.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WINDOW_SIZE = 8, ROUND_COUNT = 9 };
static const ncclNet_v12_t *net;
static char buffer[4096];

static void check_status(int status) {
  if (status) exit(1);
}

static double get_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

static int compare_doubles(const void *left, const void *right) {
  return (*(double *)left > *(double *)right) - (*(double *)left < *(double *)right);
}

__attribute__((noinline)) void transfer_messages(void *comm, int is_sender, void *mr_handle, long message_count) {
  void *requests[WINDOW_SIZE], *address = buffer;
  size_t size_bytes = sizeof buffer;
  int tag = 0, is_done, received_bytes;
  for (long index = 0; index < message_count; index += WINDOW_SIZE) {
    for (void **request = requests; request < requests + WINDOW_SIZE; request++)
      check_status(is_sender ? net->isend(comm, address, size_bytes, tag, mr_handle, NULL, request)
                             : net->irecv(comm, 1, &address, &size_bytes, &tag, &mr_handle, NULL, request));
    for (void **request = requests; request < requests + WINDOW_SIZE; request++)
      check_status(net->test(*request, &is_done, &received_bytes) || !is_done);
  }
}

// Returns the median of the rounds, for each message.
static double measure_messages(void *comm, int is_sender, long message_count) {
  void *mr_handle;
  double round_nanoseconds[ROUND_COUNT];
  check_status(net->regMr(comm, buffer, sizeof buffer, NCCL_PTR_HOST, &mr_handle));
  for (int round_index = 0; round_index < ROUND_COUNT; round_index++) {
    double start_time = get_nanoseconds();
    transfer_messages(comm, is_sender, mr_handle, message_count);
    round_nanoseconds[round_index] = get_nanoseconds() - start_time;
  }
  qsort(round_nanoseconds, ROUND_COUNT, sizeof(double), compare_doubles);
  return round_nanoseconds[ROUND_COUNT / 2] / message_count;
}

int main(int argument_count, char **arguments) {
  void *context, *listener, *send_comm, *recv_comm;
  char handle[NCCL_NET_HANDLE_MAXSIZE] = {0};
  check_status(argument_count != 3);
  net = dlsym(dlopen(arguments[1], RTLD_NOW), "ncclNetPlugin_v12");
  check_status(!net || net->init(&context, 1, NULL, NULL, NULL));
  check_status(net->listen(context, 0, handle, &listener));
  check_status(net->connect(context, 0, handle, &send_comm, NULL) || net->accept(listener, &recv_comm, NULL));
  long message_count = atol(arguments[2]);
  printf("send %.1f ns, ", measure_messages(send_comm, 1, message_count));
  printf("receive %.1f ns", measure_messages(recv_comm, 0, message_count));
}
