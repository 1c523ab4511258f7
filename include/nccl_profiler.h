/* The profiler plugin ABI, versions 4 and 5, with NCCL's names.
 *
 * NCCL resolves ncclProfiler_vN with dlsym for the highest N that it supports, and adapts older
 * tables itself. It ignores the result of every call but init. */
#ifndef RUSTNET_NCCL_PROFILER_H
#define RUSTNET_NCCL_PROFILER_H

#include <stdbool.h>

#include "nccl_net.h"

/* An event's type, and its bit in the activation mask. The API events exist from v5. */
#define ncclProfileGroup (1 << 0)
#define ncclProfileColl (1 << 1)
#define ncclProfileP2p (1 << 2)
#define ncclProfileProxyOp (1 << 3)
#define ncclProfileProxyStep (1 << 4)
#define ncclProfileKernelCh (1 << 6)
#define ncclProfileGroupApi (1 << 8)
#define ncclProfileCollApi (1 << 9)
#define ncclProfileP2pApi (1 << 10)

/* An enum in NCCL. Only the states that rustnet or its tests use are declared. */
typedef int ncclProfilerEventState_t;
#define ncclProfilerProxyStepSendGPUWait 8
#define ncclProfilerProxyStepSendWait 9
#define ncclProfilerProxyStepRecvWait 10
#define ncclProfilerProxyOpInProgress_v4 19
#define ncclProfilerProxyStepSendPeerWait_v4 20
#define ncclProfilerKernelChStop 22

/* The members of the descriptor's union, which NCCL declares as anonymous structs. v4 has no
 * parentGroup, which rustnet does not read. */
typedef struct {
  const char *func;
  size_t count;
  const char *datatype;
  int root;
  void *stream;
  bool graphCaptured;
} ncclProfilerCollApi_t;

typedef struct {
  uint64_t seqNumber;
  const char *func;
  const void *sendBuff;
  void *recvBuff;
  size_t count;
  int root;
  const char *datatype;
  uint8_t nChannels;
  uint8_t nWarps;
  const char *algo;
  const char *proto;
  void *parentGroup;
} ncclProfilerColl_t;

typedef struct {
  const char *func;
  void *buff;
  const char *datatype;
  size_t count;
  int peer;
  uint8_t nChannels;
  void *parentGroup;
} ncclProfilerP2p_t;

typedef struct {
  int pid;
  uint8_t channelId;
  int peer;
  int nSteps;
  int chunkSize;
  int isSend;
} ncclProfilerProxyOp_t;

typedef struct {
  int step;
} ncclProfilerProxyStep_t;

typedef struct {
  uint8_t channelId;
  uint64_t pTimer;
} ncclProfilerKernelCh_t;

typedef union {
  ncclProfilerCollApi_t collApi;
  ncclProfilerColl_t coll;
  ncclProfilerP2p_t p2p;
  ncclProfilerProxyOp_t proxyOp;
  ncclProfilerProxyStep_t proxyStep;
  ncclProfilerKernelCh_t kernelCh;
} ncclProfilerEventFields_t;

/* In v4, type is a uint8_t followed by padding, and the descriptor is 8 bytes shorter. Every other
 * member has the same offset. NCCL initializes only the union member of the event's type. */
typedef struct {
  uint64_t type;
  void *parentObj;
  int rank;
  ncclProfilerEventFields_t fields;
} ncclProfilerEventDescr_v5_t;

/* A union in NCCL, whose other members rustnet does not read. */
typedef struct {
  uint64_t pTimer;
} ncclProfilerEventStateArgs_t;

#define RUSTNET_PROFILER_EVENT_CALLS                                                              \
  ncclResult_t (*startEvent)(void *context, void **eHandle, ncclProfilerEventDescr_v5_t *eDescr); \
  ncclResult_t (*stopEvent)(void *eHandle);                                                       \
  ncclResult_t (*recordEventState)(void *eHandle, ncclProfilerEventState_t eState,                \
                                   ncclProfilerEventStateArgs_t *eStateArgs);                     \
  ncclResult_t (*finalize)(void *context);

typedef struct {
  const char *name;
  ncclResult_t (*init)(void **context, int *eActivationMask, const char *commName,
                       uint64_t commHash, int nNodes, int nranks, int rank,
                       ncclDebugLogger_t logfn);
  RUSTNET_PROFILER_EVENT_CALLS
} ncclProfiler_v4_t;

typedef struct {
  const char *name;
  ncclResult_t (*init)(void **context, uint64_t commId, int *eActivationMask, const char *commName,
                       int nNodes, int nranks, int rank, ncclDebugLogger_t logfn);
  RUSTNET_PROFILER_EVENT_CALLS
} ncclProfiler_v5_t;

#endif
