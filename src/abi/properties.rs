//! `getProperties` and `makeVDevice`, in the struct layout of each ABI version.

use std::ffi::c_int;
use std::{array, ptr};

use rustnet_bindings::nccl::*;

use super::{guard_ffi_call, read_arg, write_output_parameter};
use crate::compat::NetAbiQuirks;
use crate::device::{AgreedProperties, NetDevice};
use crate::error::{Result, error};
use crate::plugin;
use crate::transport::{MAX_MESSAGE_BYTES, MAX_RECVS};

/// The `ncclNetProperties` struct of one ABI version.
pub trait VersionedProperties {
    /// Describes `device`. The struct points to its strings, which are never freed.
    fn from_device(device: &'static NetDevice, agreed_properties: AgreedProperties) -> Self;
}

/// Fills in the fields that every version has. The latency stays 0, as it does for NCCL's own
/// transports: ranks that reported different ones could choose different algorithms.
macro_rules! impl_properties {
    ($type:ident, |$device:ident, $properties:ident| { $($field:ident: $value:expr),* $(,)? }) => {
        impl VersionedProperties for $type {
            #[allow(clippy::needless_update)]
            fn from_device($device: &'static NetDevice, $properties: AgreedProperties) -> Self {
                Self {
                    name: $properties.name.as_ptr().cast_mut(),
                    pciPath: $device.pci_path.as_ref().map_or(ptr::null(), |path| path.as_ptr()).cast_mut(),
                    guid: $device.guid,
                    ptrSupport: compute_ptr_support($properties),
                    speed: $device.speed_mbps as c_int,
                    port: $device.port,
                    maxComms: $device.max_comm_count,
                    maxRecvs: MAX_RECVS as c_int,
                    $($field: $value,)*
                    ..Self::default()
                }
            }
        }
    };
}

impl_properties!(ncclNetProperties_v6_t, |device, agreed_properties| {});
impl_properties!(ncclNetProperties_v7_t, |device, agreed_properties| {});
impl_properties!(ncclNetProperties_v8_t, |device, agreed_properties| {
    regIsGlobal: NetAbiQuirks::new(8).is_reg_global(agreed_properties.supports_gpudirect).into(),
});
impl_properties!(ncclNetProperties_v9_t, |device, agreed_properties| {
    vProps: ncclNetVDeviceProps_v9_t {
        ndevs: device.member_indexes.len().min(4) as c_int,
        devs: list_members(device),
    },
    maxP2pBytes: MAX_MESSAGE_BYTES,
    maxCollBytes: MAX_MESSAGE_BYTES,
});
impl_properties!(ncclNetProperties_v11_t, |device, agreed_properties| {
    vProps: ncclNetVDeviceProps_v11_t {
        ndevs: device.member_indexes.len().min(4) as c_int,
        devs: list_members(device),
    },
    maxP2pBytes: MAX_MESSAGE_BYTES,
    maxCollBytes: MAX_MESSAGE_BYTES,
    maxMultiRequestSize: 1,
});
impl_properties!(ncclNetProperties_v12_t, |device, agreed_properties| {
    vProps: ncclNetVDeviceProps_v12_t {
        ndevs: device.member_indexes.len() as c_int,
        devs: list_members(device),
    },
    maxP2pBytes: MAX_MESSAGE_BYTES,
    maxCollBytes: MAX_MESSAGE_BYTES,
    maxMultiRequestSize: 1,
    railId: device.rail_id.unwrap_or(-1),
    planeId: device.plane_id.unwrap_or(-1),
});

fn compute_ptr_support(agreed_properties: AgreedProperties) -> c_int {
    NCCL_PTR_HOST
        | (NCCL_PTR_CUDA * c_int::from(agreed_properties.supports_gpudirect))
        | (NCCL_PTR_DMABUF * c_int::from(agreed_properties.supports_dmabuf))
}

fn list_members<const N: usize>(device: &NetDevice) -> [c_int; N] {
    array::from_fn(|index| device.member_indexes.get(index).map_or(0, |member| *member as c_int))
}

/// `getProperties`.
pub unsafe extern "C" fn get_properties<P: VersionedProperties>(
    device: c_int,
    properties: *mut P,
) -> ncclResult_t {
    guard_ffi_call(|| {
        let device_list = &plugin::get_plugin()?.devices;
        let device = device_list.get(device)?;
        let device_properties = P::from_device(device, device_list.get_agreed_properties(device));
        // SAFETY: NCCL's pointer is valid.
        unsafe { write_output_parameter(properties, device_properties) }
    })
}

/// Fuses the first `member_count` of `devices`, and returns the index of the virtual device.
fn make_vdevice(member_count: c_int, devices: &[c_int]) -> Result<c_int> {
    let members =
        usize::try_from(member_count).ok().and_then(|member_count| devices.get(..member_count));
    let members = members.ok_or_else(|| {
        error!(
            InvalidUsage,
            "makeVDevice: cannot fuse ndevs={member_count} devices, as the limit is {}",
            devices.len()
        )
    })?;
    Ok(plugin::get_plugin()?.make_vdevice(members)? as c_int)
}

/// `makeVDevice` of v9 to v11.
pub unsafe extern "C" fn make_vdevice_v9(
    device: *mut c_int,
    vdevice_props: *mut ncclNetVDeviceProps_v9_t,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid.
    guard_ffi_call(|| unsafe {
        let vdevice_props = read_arg(vdevice_props)?;
        write_output_parameter(device, make_vdevice(vdevice_props.ndevs, &vdevice_props.devs)?)
    })
}

/// `makeVDevice` from v12, whose struct holds more members.
pub unsafe extern "C" fn make_vdevice_v12(
    device: *mut c_int,
    vdevice_props: *mut ncclNetVDeviceProps_v12_t,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid.
    guard_ffi_call(|| unsafe {
        let vdevice_props = read_arg(vdevice_props)?;
        write_output_parameter(device, make_vdevice(vdevice_props.ndevs, &vdevice_props.devs)?)
    })
}
