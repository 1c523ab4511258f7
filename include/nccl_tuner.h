/* The tuner plugin ABI, versions 1 to 6, with NCCL's names. The macros are as in nccl_net.h.
 *
 * NCCL resolves ncclTunerPlugin_vN with dlsym for the highest N that it supports. An error from
 * init fails the communicator, and an error from a query fails the collective. */
#ifndef RUSTNET_NCCL_TUNER_H
#define RUSTNET_NCCL_TUNER_H

#include "nccl_net.h"

/* An enum in NCCL: broadcast 0, reduce 1, all-gather 2, reduce-scatter 3, all-reduce 4. */
typedef int ncclFunc_t;

/* The NVLink domains and NCCL's cost model, the same in v5 and v6. rustnet reads neither. */
typedef void ncclNvlDomainInfo_v5_t;
typedef void ncclTunerConstants_v5_t;

#define RUSTNET_TUNER_INIT_V2                                                                     \
  ncclResult_t (*init)(size_t nRanks, size_t nNodes, ncclDebugLogger_t logFunction, void **context);
#define RUSTNET_TUNER_INIT_V5                                                                     \
  ncclResult_t (*init)(void **ctx, uint64_t commId, size_t nRanks, size_t nNodes,                 \
                       ncclDebugLogger_t logFunction, ncclNvlDomainInfo_v5_t *nvlDomainInfo,      \
                       ncclTunerConstants_v5_t *constants);

/* Algorithms: tree 0, ring 1, CollNet direct 2, CollNet chain 3, NVLS 4, NVLS tree 5, PAT 6.
 * Protocols: LL 0, LL128 1, Simple 2.
 * nBytes is the size of the larger buffer. *nChannels is 0 on entry, which lets NCCL choose.
 *
 * In v1 and v2, getCollInfo sets both *algorithm and *protocol, or neither. NCCL validates none of
 * the outputs. */
#define RUSTNET_COLL_INFO_V1                                                                      \
  ncclFunc_t collType, size_t nBytes, int collNetSupport, int nvlsSupport, int numPipeOps,        \
  int *algorithm, int *protocol

/* From v3, collCostTable is a contiguous float[numAlgo][numProto] of microseconds, although NCCL
 * declares it as float **. A negative entry is unavailable; NCCL selects the minimum of the rest. */
#define RUSTNET_COLL_INFO_V3                                                                      \
  ncclFunc_t collType, size_t nBytes, int numPipeOps, float *collCostTable, int numAlgo,          \
  int numProto

/* regBuff can differ between ranks. */
#define RUSTNET_GET_COLL_INFO_V4                                                                  \
  ncclResult_t (*getCollInfo)(void *context, RUSTNET_COLL_INFO_V3, int regBuff, int *nChannels);

typedef struct {
  const char *name;
  ncclResult_t (*init)(size_t nRanks, size_t nNodes, ncclDebugLogger_t logFunction);
  ncclResult_t (*getCollInfo)(RUSTNET_COLL_INFO_V1, int *nChannels);
  ncclResult_t (*destroy)(void);
} ncclTuner_v1_t;

typedef struct {
  const char *name;
  RUSTNET_TUNER_INIT_V2
  ncclResult_t (*getCollInfo)(void *context, RUSTNET_COLL_INFO_V1, int *nChannels);
  ncclResult_t (*destroy)(void *context);
} ncclTuner_v2_t;

typedef struct {
  const char *name;
  RUSTNET_TUNER_INIT_V2
  ncclResult_t (*getCollInfo)(void *context, RUSTNET_COLL_INFO_V3, int *nChannels);
  ncclResult_t (*destroy)(void *context);
} ncclTuner_v3_t;

typedef struct {
  const char *name;
  RUSTNET_TUNER_INIT_V2 RUSTNET_GET_COLL_INFO_V4
  ncclResult_t (*destroy)(void *context);
} ncclTuner_v4_t;

typedef struct {
  const char *name;
  RUSTNET_TUNER_INIT_V5 RUSTNET_GET_COLL_INFO_V4
  ncclResult_t (*finalize)(void *context);
} ncclTuner_v5_t;

typedef struct {
  const char *name;
  RUSTNET_TUNER_INIT_V5 RUSTNET_GET_COLL_INFO_V4
  ncclResult_t (*finalize)(void *context);
  /* *chunkSize is NCCL's value on entry. Except with CollNet, nBytes is for one channel. */
  ncclResult_t (*getChunkSize)(void *context, ncclFunc_t collType, size_t nBytes, int algo,
                               int proto, int nChannels, size_t *chunkSize);
} ncclTuner_v6_t;

#endif
