/* The net plugin ABI, versions 6 to 12. Every type, member, parameter and constant has NCCL's name.
 *
 * NCCL resolves the data symbol ncclNetPlugin_vN for the highest N that it supports. The RUSTNET_
 * macros declare members that several versions share; a suffix is the version that introduced
 * them. `cc -E -P` prints each struct in full. */
#ifndef RUSTNET_NCCL_NET_H
#define RUSTNET_NCCL_NET_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6,
} ncclResult_t;

/* Size in bytes of `handle`, which listen writes and NCCL delivers to the peer's connect. */
#define NCCL_NET_HANDLE_MAXSIZE 128
/* Outstanding receives that a comm must accept. For sends, multiply by maxRecvs. */
#define NCCL_NET_MAX_REQUESTS 32
/* Value of *request on entry to irecv when a GPU kernel polls the buffer (v9 and later). */
#define NCCL_NET_OPTIONAL_RECV_COMPLETION 1

/* Memory types: ptrSupport is a bit mask of them, and the `type` of a registration is one. */
#define NCCL_PTR_HOST 1
#define NCCL_PTR_CUDA 2
#define NCCL_PTR_DMABUF 4

/* Enums in NCCL. They are int here, because only the values in use are declared. */
typedef int ncclDebugLogLevel, ncclNetDeviceType;

/* Values of the logger's `level`, and subsystem bits of its `flags`. */
#define NCCL_LOG_WARN 2
#define NCCL_LOG_INFO 3
#define NCCL_LOG_TRACE 5
#define NCCL_INIT 0x1
#define NCCL_NET 0x10

typedef void (*ncclDebugLogger_t)(ncclDebugLogLevel level, unsigned long flags, const char *file,
                                  int line, const char *fmt, ...);

/* Opaque here, because rustnet never calls or dereferences them. NCCL has one layout of the device
 * handle for v7 to v12, and one of the attributes for v11 and v12. */
typedef void *ncclProfilerCallback_t;
typedef void ncclNetDeviceHandle_v7_t;
typedef void ncclNetAttr_v11_t;

/* trafficClass is -1 if the application set none. */
typedef struct { int trafficClass; } ncclNetCommConfig_v10_t;
typedef ncclNetCommConfig_v10_t ncclNetCommConfig_v11_t, ncclNetCommConfig_v12_t;

/* The first ndevs elements of devs are the physical device indices of a virtual (fused) device. */
#define NCCL_NET_MAX_DEVS_PER_NIC_V11 4
#define NCCL_NET_MAX_DEVS_PER_NIC_V12 8
typedef struct { int ndevs; int devs[NCCL_NET_MAX_DEVS_PER_NIC_V11]; } ncclNetVDeviceProps_v9_t;
typedef ncclNetVDeviceProps_v9_t ncclNetVDeviceProps_v10_t, ncclNetVDeviceProps_v11_t;
typedef struct { int ndevs; int devs[NCCL_NET_MAX_DEVS_PER_NIC_V12]; } ncclNetVDeviceProps_v12_t;

/* speed is in Mbit/s, and latency in microseconds. */
#define RUSTNET_PROPS_IDENTITY char *name; char *pciPath; uint64_t guid; int ptrSupport;
#define RUSTNET_PROPS_LINK int speed; int port; float latency; int maxComms; int maxRecvs;
#define RUSTNET_PROPS_OFFLOAD ncclNetDeviceType netDeviceType; int netDeviceVersion;
#define RUSTNET_PROPS_V9(VDeviceProps)                                                            \
  RUSTNET_PROPS_IDENTITY int regIsGlobal; int forceFlush;                                         \
  RUSTNET_PROPS_LINK RUSTNET_PROPS_OFFLOAD                                                        \
  VDeviceProps vProps; size_t maxP2pBytes; size_t maxCollBytes;

typedef struct { RUSTNET_PROPS_IDENTITY RUSTNET_PROPS_LINK } ncclNetProperties_v6_t;
typedef struct {
  RUSTNET_PROPS_IDENTITY RUSTNET_PROPS_LINK RUSTNET_PROPS_OFFLOAD
} ncclNetProperties_v7_t;
typedef struct {
  RUSTNET_PROPS_IDENTITY int regIsGlobal; RUSTNET_PROPS_LINK RUSTNET_PROPS_OFFLOAD
} ncclNetProperties_v8_t;
typedef struct { RUSTNET_PROPS_V9(ncclNetVDeviceProps_v9_t) } ncclNetProperties_v9_t;
typedef ncclNetProperties_v9_t ncclNetProperties_v10_t;
typedef struct {
  RUSTNET_PROPS_V9(ncclNetVDeviceProps_v11_t) int maxMultiRequestSize;
} ncclNetProperties_v11_t;
typedef struct {
  RUSTNET_PROPS_V9(ncclNetVDeviceProps_v12_t) int maxMultiRequestSize;
  int16_t railId; int16_t planeId;
} ncclNetProperties_v12_t;

/* Parameter lists of the table members whose signature depends on the version. */
#define RUSTNET_INIT_V6 (ncclDebugLogger_t logFunction)
#define RUSTNET_INIT_V10 (ncclDebugLogger_t logFunction, ncclProfilerCallback_t profFunction)
#define RUSTNET_INIT_V11 (void **ctx, uint64_t commId, ncclNetCommConfig_v11_t *config,           \
                          ncclDebugLogger_t logFunction, ncclProfilerCallback_t profFunction)

#define RUSTNET_LISTEN_V6 (int dev, void *handle, void **listenComm)
#define RUSTNET_LISTEN_V11 (void *ctx, int dev, void *handle, void **listenComm)

/* While the connection is pending, connect and accept return ncclSuccess and a null comm. */
#define RUSTNET_CONNECT_V6 (int dev, void *handle, void **sendComm)
#define RUSTNET_CONNECT_V7 (int dev, void *handle, void **sendComm,                               \
                            ncclNetDeviceHandle_v7_t **sendDevComm)
#define RUSTNET_CONNECT_V10 (int dev, ncclNetCommConfig_v10_t *config, void *handle,              \
                             void **sendComm, ncclNetDeviceHandle_v7_t **sendDevComm)
#define RUSTNET_CONNECT_V11 (void *ctx, int dev, void *handle, void **sendComm,                   \
                             ncclNetDeviceHandle_v7_t **sendDevComm)
#define RUSTNET_ACCEPT_V6 (void *listenComm, void **recvComm)
#define RUSTNET_ACCEPT_V7 (void *listenComm, void **recvComm,                                     \
                           ncclNetDeviceHandle_v7_t **recvDevComm)

#define RUSTNET_REG_MR_V6 (void *comm, void *data, int size, int type, void **mhandle)
#define RUSTNET_REG_MR_V8 (void *comm, void *data, size_t size, int type, void **mhandle)

/* If isend or irecv returns ncclSuccess and a null *request, NCCL retries the call. */
#define RUSTNET_ISEND_V6 (void *sendComm, void *data, int size, int tag, void *mhandle,           \
                          void **request)
#define RUSTNET_ISEND_V9 (void *sendComm, void *data, size_t size, int tag, void *mhandle,        \
                          void **request)
#define RUSTNET_ISEND_V10 (void *sendComm, void *data, size_t size, int tag, void *mhandle,       \
                           void *phandle, void **request)
#define RUSTNET_IRECV_V6 (void *recvComm, int n, void **data, int *sizes, int *tags,              \
                          void **mhandles, void **request)
#define RUSTNET_IRECV_V9 (void *recvComm, int n, void **data, size_t *sizes, int *tags,           \
                          void **mhandles, void **request)
#define RUSTNET_IRECV_V10 (void *recvComm, int n, void **data, size_t *sizes, int *tags,          \
                           void **mhandles, void **phandles, void **request)

/* The members of every version, in order. Each argument after Properties selects a parameter list.
 * A null *request from iflush means that the flush is complete. */
#define RUSTNET_MEMBERS(Properties, INIT, LISTEN, CONNECT, ACCEPT, REG_MR, TRANSFER)              \
  const char *name;                                                                               \
  ncclResult_t (*init) RUSTNET_INIT_##INIT;                                                       \
  ncclResult_t (*devices)(int *ndev);                                                             \
  ncclResult_t (*getProperties)(int dev, Properties *props);                                      \
  ncclResult_t (*listen) RUSTNET_LISTEN_##LISTEN;                                                 \
  ncclResult_t (*connect) RUSTNET_CONNECT_##CONNECT;                                              \
  ncclResult_t (*accept) RUSTNET_ACCEPT_##ACCEPT;                                                 \
  ncclResult_t (*regMr) RUSTNET_REG_MR_##REG_MR;                                                  \
  ncclResult_t (*regMrDmaBuf)(void *comm, void *data, size_t size, int type, uint64_t offset,     \
                              int fd, void **mhandle);                                            \
  ncclResult_t (*deregMr)(void *comm, void *mhandle);                                             \
  ncclResult_t (*isend) RUSTNET_ISEND_##TRANSFER;                                                 \
  ncclResult_t (*irecv) RUSTNET_IRECV_##TRANSFER;                                                 \
  ncclResult_t (*iflush)(void *recvComm, int n, void **data, int *sizes, void **mhandles,         \
                         void **request);                                                         \
  ncclResult_t (*test)(void *request, int *done, int *sizes);                                     \
  ncclResult_t (*closeSend)(void *sendComm);                                                      \
  ncclResult_t (*closeRecv)(void *recvComm);                                                      \
  ncclResult_t (*closeListen)(void *listenComm);

/* Both may be null if the plugin has no device-side offload. */
#define RUSTNET_MEMBERS_V7                                                                        \
  ncclResult_t (*getDeviceMr)(void *comm, void *mhandle, void **dptr_mhandle);                    \
  ncclResult_t (*irecvConsumed)(void *recvComm, int n, void *request);

/* makeVDevice writes the index of the new device to *d. */
#define RUSTNET_MEMBERS_V9(VDeviceProps) ncclResult_t (*makeVDevice)(int *d, VDeviceProps *props);

/* setNetAttr may be null; finalize may not. */
#define RUSTNET_MEMBERS_V11                                                                       \
  ncclResult_t (*finalize)(void *ctx);                                                            \
  ncclResult_t (*setNetAttr)(void *ctx, ncclNetAttr_v11_t *netAttr);

typedef struct {
  RUSTNET_MEMBERS(ncclNetProperties_v6_t, V6, V6, V6, V6, V6, V6)
} ncclNet_v6_t;

typedef struct {
  RUSTNET_MEMBERS(ncclNetProperties_v7_t, V6, V6, V7, V7, V6, V6)
  RUSTNET_MEMBERS_V7
} ncclNet_v7_t;

typedef struct {
  RUSTNET_MEMBERS(ncclNetProperties_v8_t, V6, V6, V7, V7, V8, V6)
  RUSTNET_MEMBERS_V7
} ncclNet_v8_t;

typedef struct {
  RUSTNET_MEMBERS(ncclNetProperties_v9_t, V6, V6, V7, V7, V8, V9)
  RUSTNET_MEMBERS_V7 RUSTNET_MEMBERS_V9(ncclNetVDeviceProps_v9_t)
} ncclNet_v9_t;

typedef struct {
  RUSTNET_MEMBERS(ncclNetProperties_v10_t, V10, V6, V10, V7, V8, V10)
  RUSTNET_MEMBERS_V7 RUSTNET_MEMBERS_V9(ncclNetVDeviceProps_v10_t)
} ncclNet_v10_t;

typedef struct {
  RUSTNET_MEMBERS(ncclNetProperties_v11_t, V11, V11, V11, V7, V8, V10)
  RUSTNET_MEMBERS_V7 RUSTNET_MEMBERS_V9(ncclNetVDeviceProps_v11_t) RUSTNET_MEMBERS_V11
} ncclNet_v11_t;

typedef struct {
  RUSTNET_MEMBERS(ncclNetProperties_v12_t, V11, V11, V11, V7, V8, V10)
  RUSTNET_MEMBERS_V7 RUSTNET_MEMBERS_V9(ncclNetVDeviceProps_v12_t) RUSTNET_MEMBERS_V11
} ncclNet_v12_t;

#endif
