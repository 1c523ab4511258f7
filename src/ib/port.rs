//! One port of an HCA, which NCCL treats as one NIC.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use parking_lot::Mutex;
use rustnet_bindings::verbs::{IBV_LINK_LAYER_ETHERNET, IBV_PORT_ACTIVE};

use super::address_settings::{AddressFilter, UnmatchedSetting};
use super::hca::Hca;
use crate::error::Error;
use crate::netif::list_local_addresses;
use crate::os_error::OsError;
use crate::sys::verbs::PortAttributes;
use crate::wire::address::{Gid, LinkLayer, PathRecord, Pkey, PortAddress, PortInfo};
use crate::wire::port_error::{PortRejection, StalePath};

type PortInfoResult = Result<Arc<PortInfo>, PortRejection>;

/// A query can fail transiently, and some drivers raise no event when the carrier returns.
const CACHED_ERROR_LIFETIME: Duration = Duration::from_millis(500);
/// Some drivers report an unused GID table entry as the default prefix with a zero interface id.
const EMPTY_LINK_LOCAL_GID: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0);
/// A bit of `ibv_port_attr::flags`.
const IBV_QPF_GRH_REQUIRED: u8 = 1;

struct CachedPortInfo {
    /// [`Hca::event_count`] before the port was queried.
    event_count: u32,
    query_time: Instant,
    query_result: PortInfoResult,
}

impl CachedPortInfo {
    /// The data path calls this, so it reads the clock only for a port that is down.
    fn is_stale(&self, event_count: u32) -> bool {
        self.event_count != event_count
            || (self.query_result.is_err() && self.query_time.elapsed() >= CACHED_ERROR_LIFETIME)
    }
}

/// The GID over which a port can connect a QP to itself.
#[derive(Clone, Default)]
pub enum LoopbackSupport {
    /// The port's preferred GID. This is assumed until the port has been probed.
    #[default]
    PreferredGid,
    /// The preferred GID failed, and this one works.
    OtherGid(Gid),
    /// No GID works. The error is the first failure.
    Unsupported(Error),
}

/// A port of an HCA. `Display` gives the device name, with `:port_num` on a multi-port HCA.
pub struct IbPort {
    /// The HCA, which its ports share.
    pub hca: Arc<Hca>,
    /// The port number, from 1.
    pub port_num: u8,
    /// The link layer at discovery.
    pub link_layer: LinkLayer,
    /// The link speed at discovery, in Mb/s.
    pub speed_mbps: u32,
    /// Reading the GID and P_Key tables takes hundreds of calls, so they are cached until the next
    /// async event.
    cached_info: Mutex<Option<CachedPortInfo>>,
    address_filter: OnceLock<AddressFilter>,
    pub(super) loopback_support: Mutex<LoopbackSupport>,
}

impl IbPort {
    /// `attributes` is the result of `ibv_query_port` for `port_num`.
    pub fn new(hca: Arc<Hca>, port_num: u8, attributes: &PortAttributes) -> Self {
        let is_ethernet = u32::from(attributes.port_attr.link_layer) == IBV_LINK_LAYER_ETHERNET;
        let speed_mbps = if hca.config.queries_port_speed
            && let Some(speed_mbps) = hca.context.query_port_speed_mbps(port_num)
        {
            speed_mbps as u32
        } else {
            compute_speed_mbps(attributes)
        };
        Self {
            hca,
            port_num,
            link_layer: if is_ethernet { LinkLayer::Roce } else { LinkLayer::InfiniBand },
            speed_mbps,
            cached_info: Mutex::new(None),
            address_filter: OnceLock::new(),
            loopback_support: Mutex::default(),
        }
    }

    /// The port's directory in sysfs.
    pub fn sysfs_path(&self) -> PathBuf {
        self.hca.sysfs_path.join(format!("ports/{}", self.port_num))
    }

    /// Whether the fabric may use adaptive routing. As in NCCL, the default is true on InfiniBand.
    pub fn has_adaptive_routing(&self) -> bool {
        self.hca.config.uses_adaptive_routing.unwrap_or(self.link_layer == LinkLayer::InfiniBand)
    }

    /// Whether WRs may use `IBV_SEND_INLINE`. The default is false on Broadcom NICs: their provider
    /// in rdma-core 47 to 56.0 corrupts inline WRs, and no verb reports the provider's version.
    pub fn uses_inline_data(&self) -> bool {
        const BROADCOM_VENDOR_ID: u32 = 0x14e4;
        let vendor_id = self.hca.context.attributes().vendor_id;
        self.hca.config.uses_inline.unwrap_or(vendor_id != BROADCOM_VENDOR_ID)
    }

    /// False once a probe has found no GID over which the port reaches itself.
    pub fn may_loop_back(&self) -> bool {
        !matches!(*self.loopback_support.lock(), LoopbackSupport::Unsupported(_))
    }

    /// Returns the port's current addresses, or why it is unusable. The result is cached.
    pub fn query_port_info(&self) -> PortInfoResult {
        let event_count = self.hca.event_count();
        let mut cached_info = self.cached_info.lock();
        cached_info.take_if(|cached_info| cached_info.is_stale(event_count));
        let cached_info = cached_info.get_or_insert_with(|| {
            let port_info = self.read_port_info().map(Arc::new);
            CachedPortInfo { event_count, query_time: Instant::now(), query_result: port_info }
        });
        cached_info.query_result.clone()
    }

    /// A warning for each GID or P_Key variable that matched nothing when the port was first read.
    pub fn address_warnings(&self) -> &[UnmatchedSetting] {
        self.address_filter.get().map_or(&[], |filter| &filter.warnings)
    }

    /// Checks that the port is active, still has the address `path.local`, and supports `path.mtu`.
    pub fn validate_path(&self, path: &PathRecord) -> Result<(), StalePath> {
        let port_info = self
            .query_port_info()
            .map_err(|rejection| StalePath::PortUnusable { port: self.to_string(), rejection })?;
        let PortAddress { gid, lid, pkey, .. } = &path.local;
        let has_gid = port_info
            .gids
            .iter()
            .any(|entry| entry.index == gid.index && entry.address == gid.address);
        let has_pkey = port_info
            .pkeys
            .iter()
            .any(|entry| entry.index == pkey.index && entry.value == pkey.value);
        let has_address = has_gid && has_pkey && port_info.lid == *lid;
        if has_address
            && path.link_layer == port_info.link_layer
            && (1..=port_info.mtu).contains(&path.mtu)
        {
            return Ok(());
        }
        Err(StalePath::AddressChanged { port: self.to_string() })
    }

    /// Formats the packet loss counters that the driver has, each as ` name=value`.
    pub fn describe_error_counters(&self) -> String {
        let counter_directory = self.sysfs_path().join("hw_counters");
        let format_counter = |name| {
            let file_text = fs::read_to_string(counter_directory.join(name)).ok()?;
            Some(format!(" {name}={}", file_text.trim()))
        };
        ["local_ack_timeout_err", "packet_seq_err", "retry_exceeded_err"]
            .into_iter()
            .filter_map(format_counter)
            .collect()
    }

    fn read_port_info(&self) -> Result<PortInfo, PortRejection> {
        if self.hca.has_failed() {
            return Err(PortRejection::DeviceFailed);
        }
        let attributes = match self.hca.context.query_port(self.port_num) {
            Ok(attributes) => attributes.port_attr,
            Err(error) => return Err(PortRejection::QueryFailed(OsError::new(&error))),
        };
        if attributes.state != IBV_PORT_ACTIVE {
            return Err(PortRejection::NotActive { state: attributes.state });
        }
        let gids = self.query_gids();
        if gids.is_empty() {
            return Err(PortRejection::NoGid);
        }
        let pkeys = self.query_pkeys(attributes.pkey_tbl_len);
        if pkeys.is_empty() {
            return Err(PortRejection::NoPkey);
        }
        let name = self.to_string();
        let filter = self.address_filter.get_or_init(|| {
            AddressFilter::new(self.hca.config.addresses, &name, self.link_layer, &gids, &pkeys)
        });
        Ok(PortInfo {
            name,
            link_layer: self.link_layer,
            mtu: attributes.active_mtu,
            lid: attributes.lid,
            is_grh_required: attributes.flags & IBV_QPF_GRH_REQUIRED != 0,
            gids: filter.select_gids(self.link_layer, gids),
            pkeys: filter.select_pkeys(pkeys),
        })
    }

    /// Returns every GID of the port, regardless of the settings.
    pub(super) fn query_gids(&self) -> Vec<Gid> {
        let attributes = self.hca.context.query_port(self.port_num);
        let table_len = attributes.map_or(0, |attributes| attributes.port_attr.gid_tbl_len);
        let prefix_lens = list_local_addresses();
        // Tables are sparse in containers, and an unused entry may read as zeros or as an error.
        let gid_indexes = (0..=u8::MAX).take(table_len as usize);
        gid_indexes.filter_map(|index| self.query_gid(index, &prefix_lens)).collect()
    }

    fn query_pkeys(&self, table_len: u16) -> Vec<Pkey> {
        if self.link_layer == LinkLayer::Roce {
            return vec![Pkey::DEFAULT];
        }
        let query_pkey = |index| {
            let pkey_value = self.hca.context.query_pkey(self.port_num, index).ok()?;
            Some(Pkey { index, value: pkey_value, deselecting_setting: None })
        };
        (0..table_len).filter_map(query_pkey).filter(|pkey| !pkey.has_key(0)).collect()
    }

    /// `prefix_lens` has the prefix length of each IP address in this network namespace.
    fn query_gid(&self, index: u8, prefix_lens: &HashMap<IpAddr, u8>) -> Option<Gid> {
        let address = Ipv6Addr::from(self.hca.context.query_gid(self.port_num, index).ok()?);
        if address.is_unspecified() || address == EMPTY_LINK_LOCAL_GID {
            return None;
        }
        let type_path = self.sysfs_path().join(format!("gid_attrs/types/{index}"));
        let is_v2 = fs::read_to_string(type_path).is_ok_and(|gid_type| gid_type.contains("v2"));
        Some(Gid {
            index,
            address,
            roce_version: if is_v2 { 2 } else { 1 },
            prefix_len: prefix_lens.get(&address.to_canonical()).copied(),
            deselecting_setting: None,
        })
    }
}

/// Multiplies `active_width` by the speed of one physical lane. Each is a mask with one bit set.
fn compute_speed_mbps(attributes: &PortAttributes) -> u32 {
    const LINK_WIDTHS: [u32; 5] = [1, 4, 8, 12, 2];
    const LANE_SPEEDS_MBPS: [u32; 9] =
        [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    let decode_mask =
        |table: &[u32], mask: u32| table[(mask.trailing_zeros() as usize).min(table.len() - 1)];
    decode_mask(&LINK_WIDTHS, attributes.port_attr.active_width.into())
        * decode_mask(&LANE_SPEEDS_MBPS, attributes.speed_code)
}

impl fmt::Display for IbPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.hca.name)?;
        if self.hca.is_multi_port() {
            write!(f, ":{}", self.port_num)?;
        }
        Ok(())
    }
}
