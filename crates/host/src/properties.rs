//! Listing, describing and fusing devices.

use anyhow::Context;
use rustnet_bindings::nccl;

use crate::plugin::{call_plugin, read_c_string};
use crate::{Error, NetContext, Result};

/// A device's properties. A field is `None` in the versions that lack it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Properties {
    /// `name`.
    pub name: String,
    /// `pciPath`.
    pub pci_path: Option<String>,
    /// `guid`.
    pub guid: u64,
    /// A set of `nccl::NCCL_PTR_*` bits.
    pub ptr_support: i32,
    /// `speed`.
    pub speed_mbps: i32,
    /// `port`.
    pub port: i32,
    /// `latency`.
    pub latency_us: f32,
    /// `maxComms`.
    pub max_comm_count: i32,
    /// `maxRecvs`.
    pub max_recv_count: i32,
    /// `netDeviceType` and `netDeviceVersion`.
    pub net_device_type: Option<(i32, i32)>,
    /// `regIsGlobal`.
    pub reg_is_global: Option<i32>,
    /// `forceFlush`.
    pub force_flush: Option<i32>,
    /// `vProps.devs`.
    pub members: Option<Vec<i32>>,
    /// `maxP2pBytes`.
    pub max_p2p_bytes: Option<usize>,
    /// `maxCollBytes`.
    pub max_collective_bytes: Option<usize>,
    /// `maxMultiRequestSize`.
    pub max_multi_request_count: Option<i32>,
    /// `railId`.
    pub rail_id: Option<i16>,
    /// `planeId`.
    pub plane_id: Option<i16>,
}

impl Properties {
    /// Whether `ptr_support` includes CUDA or dma-buf memory.
    pub fn offers_gpudirect(&self) -> bool {
        self.ptr_support & (nccl::NCCL_PTR_CUDA | nccl::NCCL_PTR_DMABUF) != 0
    }
}

/// Each version's fields are those of the one before, and a few more.
macro_rules! convert_properties {
    (V6, $raw:ident) => {
        Properties {
            // SAFETY: the plugin keeps both strings until it is unloaded.
            name: unsafe { read_c_string($raw.name) }.unwrap_or_default(),
            // SAFETY: as above.
            pci_path: unsafe { read_c_string($raw.pciPath) },
            guid: $raw.guid,
            ptr_support: $raw.ptrSupport,
            speed_mbps: $raw.speed,
            port: $raw.port,
            latency_us: $raw.latency,
            max_comm_count: $raw.maxComms,
            max_recv_count: $raw.maxRecvs,
            ..Properties::default()
        }
    };
    (V7, $raw:ident) => {
        Properties {
            net_device_type: Some(($raw.netDeviceType, $raw.netDeviceVersion)),
            ..convert_properties!(V6, $raw)
        }
    };
    (V8, $raw:ident) => {
        Properties { reg_is_global: Some($raw.regIsGlobal), ..convert_properties!(V7, $raw) }
    };
    (V9, $raw:ident) => {
        Properties {
            force_flush: Some($raw.forceFlush),
            members: $raw.vProps.devs.get(..$raw.vProps.ndevs as usize).map(Vec::from),
            max_p2p_bytes: Some($raw.maxP2pBytes),
            max_collective_bytes: Some($raw.maxCollBytes),
            ..convert_properties!(V8, $raw)
        }
    };
    (V11, $raw:ident) => {
        Properties {
            max_multi_request_count: Some($raw.maxMultiRequestSize),
            ..convert_properties!(V9, $raw)
        }
    };
    (V12, $raw:ident) => {
        Properties {
            rail_id: Some($raw.railId),
            plane_id: Some($raw.planeId),
            ..convert_properties!(V11, $raw)
        }
    };
}

impl NetContext {
    /// Returns the index and the name of the device that has either. rustnet's `_rn` suffix is
    /// ignored.
    pub fn find_device(&self, name_or_index: &str) -> anyhow::Result<(i32, String)> {
        let names: Vec<_> =
            self.get_all_properties()?.into_iter().map(|device| device.name).collect();
        let strip_suffix = |name: &str| name.strip_suffix("_rn").unwrap_or(name).to_owned();
        let name_index =
            names.iter().position(|name| strip_suffix(name) == strip_suffix(name_or_index));
        let index = name_index.or(name_or_index.parse().ok()).filter(|&index| index < names.len());
        let index = index.with_context(|| {
            format!("no device {name_or_index:?}; available devices: {names:?}")
        })?;
        Ok((index as i32, names[index].clone()))
    }

    /// Calls `devices`.
    pub fn get_device_count(&self) -> Result<i32> {
        let mut device_count = -1;
        call_plugin!(self.plugin, devices(&mut device_count))?;
        Ok(device_count)
    }

    /// Calls `getProperties`.
    pub fn get_properties(&self, device: i32) -> Result<Properties> {
        macro_rules! read_properties {
            ($layout:ident, $($version:ident)|+) => {{
                let mut properties = Default::default();
                call_plugin!(self.plugin, getProperties { $($version)|+ => (device, &mut properties), })?;
                convert_properties!($layout, properties)
            }};
        }
        Ok(match self.plugin.version() {
            6 => read_properties!(V6, V6),
            7 => read_properties!(V7, V7),
            8 => read_properties!(V8, V8),
            9 | 10 => read_properties!(V9, V9 | V10),
            11 => read_properties!(V11, V11),
            _ => read_properties!(V12, V12),
        })
    }

    /// Returns the properties of every device, in order.
    pub fn get_all_properties(&self) -> Result<Vec<Properties>> {
        (0..self.get_device_count()?).map(|device| self.get_properties(device)).collect()
    }

    /// Calls `makeVDevice` to fuse the devices `members`, and returns the new index.
    pub fn make_vdevice(&self, members: &[i32]) -> Result<i32> {
        fn pad_array<const N: usize>(members: &[i32]) -> Result<[i32; N]> {
            let mut padded_members = [0; N];
            let prefix = padded_members
                .get_mut(..members.len())
                .ok_or_else(|| Error::new_unsupported("makeVDevice"))?;
            prefix.copy_from_slice(members);
            Ok(padded_members)
        }
        let (mut device, ndevs) = (-1, members.len() as i32);
        call_plugin!(self.plugin, makeVDevice {
            V9 | V10 | V11 => (
                &mut device,
                &mut nccl::ncclNetVDeviceProps_v9_t { ndevs, devs: pad_array(members)? }
            ),
            V12 => (
                &mut device,
                &mut nccl::ncclNetVDeviceProps_v12_t { ndevs, devs: pad_array(members)? }
            ),
        })?;
        Ok(device)
    }
}
