//! Sizes, offsets and constants of NCCL's ABI on 64-bit Linux, as literals.
//!
//! The plugin and `rustnet-host` are both generated from `include/`, so they agree with each other
//! even if it is wrong. These values were verified against NCCL's own headers.

use std::mem::offset_of;

use rustnet_bindings::nccl::*;

/// Asserts the size of each type, and the offset of each listed member, in bytes.
macro_rules! assert_layout {
    ($($type:ty),+; $size:literal; $members:tt) => {$(
        assert_eq!(size_of::<$type>(), $size, "size of {}", stringify!($type));
        assert_layout!(@offsets $type; $members);
    )+};
    (@offsets $type:ty; { $($member:ident: $offset:literal),* $(,)? }) => {$(
        assert_eq!(offset_of!($type, $member), $offset, "{}", stringify!($type.$member));
    )*};
}

#[test]
fn profiler_types_match_nccl() {
    assert_layout!(ncclProfiler_v4_t, ncclProfiler_v5_t; 48; {
        name: 0, init: 8, startEvent: 16, stopEvent: 24, recordEventState: 32, finalize: 40,
    });
    assert_layout!(ncclProfilerEventDescr_v5_t; 112; { type_: 0, parentObj: 8, rank: 16, fields: 24 });
    assert_layout!(ncclProfilerCollApi_t; 48; {
        func: 0, count: 8, datatype: 16, root: 24, graphCaptured: 40,
    });
    assert_layout!(ncclProfilerColl_t; 88; { func: 8, count: 32, root: 40, datatype: 48, algo: 64 });
    assert_layout!(ncclProfilerP2p_t; 48; { func: 0, datatype: 16, count: 24, peer: 32 });
    assert_layout!(ncclProfilerProxyOp_t; 24; { pid: 0, peer: 8, isSend: 20 });
    assert_layout!(ncclProfilerKernelCh_t; 16; { pTimer: 8 });
}

#[test]
fn net_tables_match_nccl() {
    assert_layout!(ncclNet_v6_t; 136; {
        name: 0, init: 8, devices: 16, getProperties: 24, listen: 32, connect: 40, accept: 48,
        regMr: 56, regMrDmaBuf: 64, deregMr: 72, isend: 80, irecv: 88, iflush: 96, test: 104,
        closeSend: 112, closeRecv: 120, closeListen: 128,
    });
    assert_layout!(ncclNet_v7_t, ncclNet_v8_t; 152; {
        name: 0, init: 8, devices: 16, getProperties: 24, listen: 32, connect: 40, accept: 48,
        regMr: 56, regMrDmaBuf: 64, deregMr: 72, isend: 80, irecv: 88, iflush: 96, test: 104,
        closeSend: 112, closeRecv: 120, closeListen: 128, getDeviceMr: 136, irecvConsumed: 144,
    });
    assert_layout!(ncclNet_v9_t, ncclNet_v10_t; 160; {
        name: 0, init: 8, devices: 16, getProperties: 24, listen: 32, connect: 40, accept: 48,
        regMr: 56, regMrDmaBuf: 64, deregMr: 72, isend: 80, irecv: 88, iflush: 96, test: 104,
        closeSend: 112, closeRecv: 120, closeListen: 128, getDeviceMr: 136, irecvConsumed: 144,
        makeVDevice: 152,
    });
    assert_layout!(ncclNet_v11_t, ncclNet_v12_t; 176; {
        name: 0, init: 8, devices: 16, getProperties: 24, listen: 32, connect: 40, accept: 48,
        regMr: 56, regMrDmaBuf: 64, deregMr: 72, isend: 80, irecv: 88, iflush: 96, test: 104,
        closeSend: 112, closeRecv: 120, closeListen: 128, getDeviceMr: 136, irecvConsumed: 144,
        makeVDevice: 152, finalize: 160, setNetAttr: 168,
    });
}

#[test]
fn net_properties_match_nccl() {
    assert_layout!(ncclNetProperties_v6_t; 48; {
        name: 0, pciPath: 8, guid: 16, ptrSupport: 24, speed: 28, port: 32, latency: 36,
        maxComms: 40, maxRecvs: 44,
    });
    assert_layout!(ncclNetProperties_v7_t; 56; {
        name: 0, pciPath: 8, guid: 16, ptrSupport: 24, speed: 28, port: 32, latency: 36,
        maxComms: 40, maxRecvs: 44, netDeviceType: 48, netDeviceVersion: 52,
    });
    assert_layout!(ncclNetProperties_v8_t; 64; {
        name: 0, pciPath: 8, guid: 16, ptrSupport: 24, regIsGlobal: 28, speed: 32, port: 36,
        latency: 40, maxComms: 44, maxRecvs: 48, netDeviceType: 52, netDeviceVersion: 56,
    });
    assert_layout!(ncclNetProperties_v9_t, ncclNetProperties_v10_t; 104; {
        name: 0, pciPath: 8, guid: 16, ptrSupport: 24, regIsGlobal: 28, forceFlush: 32, speed: 36,
        port: 40, latency: 44, maxComms: 48, maxRecvs: 52, netDeviceType: 56, netDeviceVersion: 60,
        vProps: 64, maxP2pBytes: 88, maxCollBytes: 96,
    });
    assert_layout!(ncclNetProperties_v11_t; 112; {
        name: 0, pciPath: 8, guid: 16, ptrSupport: 24, regIsGlobal: 28, forceFlush: 32, speed: 36,
        port: 40, latency: 44, maxComms: 48, maxRecvs: 52, netDeviceType: 56, netDeviceVersion: 60,
        vProps: 64, maxP2pBytes: 88, maxCollBytes: 96, maxMultiRequestSize: 104,
    });
    assert_layout!(ncclNetProperties_v12_t; 128; {
        name: 0, pciPath: 8, guid: 16, ptrSupport: 24, regIsGlobal: 28, forceFlush: 32, speed: 36,
        port: 40, latency: 44, maxComms: 48, maxRecvs: 52, netDeviceType: 56, netDeviceVersion: 60,
        vProps: 64, maxP2pBytes: 104, maxCollBytes: 112, maxMultiRequestSize: 120, railId: 124,
        planeId: 126,
    });
}

#[test]
fn argument_structs_match_nccl() {
    assert_layout!(ncclNetVDeviceProps_v9_t, ncclNetVDeviceProps_v10_t; 20; {
        ndevs: 0, devs: 4,
    });
    assert_layout!(ncclNetVDeviceProps_v11_t; 20; {
        ndevs: 0, devs: 4,
    });
    assert_layout!(ncclNetVDeviceProps_v12_t; 36; {
        ndevs: 0, devs: 4,
    });
    assert_layout!(ncclNetCommConfig_v10_t, ncclNetCommConfig_v11_t, ncclNetCommConfig_v12_t; 4; {
        trafficClass: 0,
    });
}

#[test]
fn tuner_tables_match_nccl() {
    assert_layout!(ncclTuner_v1_t, ncclTuner_v2_t, ncclTuner_v3_t, ncclTuner_v4_t; 32; {
        name: 0, init: 8, getCollInfo: 16, destroy: 24,
    });
    assert_layout!(ncclTuner_v5_t; 32; {
        name: 0, init: 8, getCollInfo: 16, finalize: 24,
    });
    assert_layout!(ncclTuner_v6_t; 40; {
        name: 0, init: 8, getCollInfo: 16, finalize: 24, getChunkSize: 32,
    });
}

#[test]
fn constants_match_nccl() {
    assert_eq!(ncclSuccess, 0);
    assert_eq!(ncclUnhandledCudaError, 1);
    assert_eq!(ncclSystemError, 2);
    assert_eq!(ncclInternalError, 3);
    assert_eq!(ncclInvalidArgument, 4);
    assert_eq!(ncclInvalidUsage, 5);
    assert_eq!(ncclRemoteError, 6);
    assert_eq!(NCCL_NET_HANDLE_MAXSIZE, 128);
    assert_eq!(NCCL_NET_MAX_REQUESTS, 32);
    assert_eq!(NCCL_NET_OPTIONAL_RECV_COMPLETION, 1);
    assert_eq!(NCCL_PTR_HOST, 1);
    assert_eq!(NCCL_PTR_CUDA, 2);
    assert_eq!(NCCL_PTR_DMABUF, 4);
    assert_eq!(NCCL_LOG_WARN, 2);
    assert_eq!(NCCL_LOG_INFO, 3);
    assert_eq!(NCCL_LOG_TRACE, 5);
    assert_eq!(NCCL_INIT, 1);
    assert_eq!(NCCL_NET, 16);
}
