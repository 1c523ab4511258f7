/* A mock libnccl for `rustnet tune`. It calls the real tuner, moves real data through a shared file,
 * and sleeps when LL carries 16 KiB or more. LL has the lowest cost unless PREFER_SIMPLE is set.
 * With CORRUPT_BYTES set, Simple corrupts the last word of collectives of that many bytes. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "nccl_tuner.h"

enum { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, RING = 1, LL = 0, SIMPLE = 2, SUM = 0 };
enum { MAX_RANKS = 4, MAX_WORDS = 1 << 16 };

typedef struct { char bytes[128]; } UniqueId;
typedef struct { atomic_ulong arrival_count; uint32_t inputs[MAX_RANKS][MAX_WORDS]; } SharedState;
typedef struct {
  size_t rank, rank_count;
  SharedState *shared;
  const ncclTuner_v5_t *tuner;
  void *context;
  uint32_t output[MAX_WORDS];
} Comm;

static int copy_words(const char *symbol, void *destination, const void *source, size_t word_count) {
  int (*function)(void *, const void *, size_t) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol);
  return function(destination, source, word_count * 4);
}

static void wait_at_barrier(Comm *comm) {
  size_t target_count = (comm->shared->arrival_count++ / comm->rank_count + 1) * comm->rank_count;
  while (comm->shared->arrival_count < target_count) usleep(20);
}

int ncclGetVersion(int *version) { return *version = 22809, 0; }
const char *ncclGetLastError(void *comm) { return "a failure of the mock"; }
int ncclGetUniqueId(UniqueId *id) { return 0; }

int ncclCommInitRank(Comm **comm_out, int rank_count, UniqueId id, int rank) {
  static const ncclTuner_v5_t *tuner;
  if (!tuner) tuner = dlsym(dlopen(getenv("NCCL_TUNER_PLUGIN"), RTLD_NOW), "ncclTunerPlugin_v5");
  int fd = open(getenv("SHARED_FILE"), O_RDWR | O_CREAT, 0600);
  if (!tuner || ftruncate(fd, sizeof(SharedState))) return 2;
  Comm *comm = *comm_out = malloc(sizeof(Comm));
  *comm = (Comm){rank, rank_count, mmap(0, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), tuner};
  return tuner->init(&comm->context, getppid(), rank_count, rank_count, NULL, NULL, NULL);
}

static int run_collective(int collective, void *source, void *destination, size_t count, int reduction, Comm *comm) {
  size_t input_words = count * (collective == REDUCE_SCATTER ? comm->rank_count : 1);
  size_t output_words = count * (collective == ALL_GATHER ? comm->rank_count : 1), bytes = 4 * (input_words > output_words ? input_words : output_words);
  float costs[2][3] = {{-1, -1, -1}, {getenv("PREFER_SIMPLE") ? 3 : 1, -1, 2}};
  int channel_count = 0;
  comm->tuner->getCollInfo(comm->context, collective, bytes, 1, *costs, 2, 3, 0, &channel_count);
  int protocol = costs[RING][SIMPLE] < costs[RING][LL] ? SIMPLE : LL;
  if (protocol == LL && bytes >= 16384) usleep(5000);

  uint32_t(*inputs)[MAX_WORDS] = comm->shared->inputs;
  if (copy_words("cuMemcpyDtoH_v2", inputs[comm->rank], source, input_words)) return 1;
  wait_at_barrier(comm);
  for (size_t i = 0; i < output_words; i++) {
    size_t input_index = collective == REDUCE_SCATTER ? comm->rank * count + i : i % count;
    uint32_t word = inputs[collective == ALL_GATHER ? i / count : 0][input_index];
    for (size_t peer = 1; collective != ALL_GATHER && collective != BROADCAST && peer < comm->rank_count; peer++)
      word = reduction == SUM ? word + inputs[peer][input_index] : word > inputs[peer][input_index] ? word : inputs[peer][input_index];
    comm->output[i] = word;
  }
  wait_at_barrier(comm);
  if (protocol == SIMPLE && getenv("CORRUPT_BYTES") && bytes == atoi(getenv("CORRUPT_BYTES"))) comm->output[output_words - 1]++;
  return collective == REDUCE && comm->rank ? 0 : copy_words("cuMemcpyHtoD_v2", destination, comm->output, output_words);
}

#define BUFFER_PARAMETERS void *source, void *destination, size_t count, int type
int ncclBroadcast(BUFFER_PARAMETERS, int root, Comm *comm) { return run_collective(BROADCAST, source, destination, count, SUM, comm); }
int ncclReduce(BUFFER_PARAMETERS, int reduction, int root, Comm *comm) { return run_collective(REDUCE, source, destination, count, reduction, comm); }
int ncclAllGather(BUFFER_PARAMETERS, Comm *comm) { return run_collective(ALL_GATHER, source, destination, count, SUM, comm); }
int ncclReduceScatter(BUFFER_PARAMETERS, int reduction, Comm *comm) { return run_collective(REDUCE_SCATTER, source, destination, count, reduction, comm); }
int ncclAllReduce(BUFFER_PARAMETERS, int reduction, Comm *comm) { return run_collective(ALL_REDUCE, source, destination, count, reduction, comm); }
